"""A folder inside a store, where other processes leave shards for its writer to take.

A shard becomes part of the store only when the writer moves it out. So a task that runs twice adds nothing twice, and
once the folder is gone, a process that is late has nowhere to write.
"""

import secrets
import socket
from dataclasses import dataclass
from pathlib import Path

import xarray as xr

from .errors import StoreError
from .manifest import Manifest
from .shard import Written, write_shard


@dataclass(frozen=True)
class DropBox:
    folder: Path
    manifest: Manifest

    def check(self) -> None:
        """The folder's name is random, so to see it is to share the writer's file system."""
        if not self.folder.is_dir():
            raise StoreError(
                f"A worker on {socket.gethostname()} does not see the store {self.folder.parent}. "
                "Choose a folder that has this same path on the client and on all workers."
            )

    def write(self, piece: xr.Dataset) -> Written:
        return write_shard(self.folder / f"{secrets.token_hex(8)}.h5", piece, self.manifest)
