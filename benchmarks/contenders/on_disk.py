"""What every library that runs a model from disk shares here: its own copy of the checkpoint, cold or warm."""

import os
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
from transformers import AutoTokenizer


class OnDisk:
    """A copy, because pages that another process has mapped cannot be dropped.

    A checkpoint larger than RAM can be neither all warm nor worth dropping, so it is read where it is, and left alone.
    """

    def __init__(self, checkpoint: str) -> None:
        self._temporary = tempfile.TemporaryDirectory(dir=Path(checkpoint).parent)
        self.root = Path(self._temporary.name)
        size = sum(file.stat().st_size for file in Path(checkpoint).glob("*.safetensors"))
        is_large = size > psutil.virtual_memory().total
        self.folder = checkpoint if is_large else str(shutil.copytree(checkpoint, self.root / "model"))
        self.tokenizer = AutoTokenizer.from_pretrained(self.folder)
        os.sync()

    def prepare(self, cold: bool) -> None:
        """Drop the files' pages, or read them all. The harness takes this time off."""
        started = time.perf_counter()
        for file in filter(Path.is_file, self.root.rglob("*")):
            with file.open("rb", buffering=0) as stream:
                if cold:
                    os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                while not cold and stream.read(1 << 24):
                    pass
        self.untimed = getattr(self, "untimed", 0) + time.perf_counter() - started

    def decoding_options(self, new_tokens: int, cold: bool) -> dict[str, Any]:
        """For a `generate` that starts cold or warm, and that stays cold from one pass to the next."""

        def between_passes(_: Any, scores: Any) -> Any:
            if cold:
                self.prepare(cold)
            return scores

        self.prepare(cold)
        return {"max_new_tokens": new_tokens, "eos_token_id": None, "logits_processor": [between_passes]}
