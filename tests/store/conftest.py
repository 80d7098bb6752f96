from pathlib import Path

import pytest
import xarray as xr

from tests.store.pieces import make_pieces, write
from workbench.store import concat, open_store
from workbench.store.shard_reader import ShardReader


@pytest.fixture
def store(tmp_path: Path) -> Path:
    """Six samples of 3, 1, 5, 2, 4 and 2 tokens, in three shards."""
    return write(tmp_path / "acts", make_pieces())


@pytest.fixture
def in_memory() -> xr.Dataset:
    return concat(make_pieces())


@pytest.fixture(params=["in memory", "lazy", "dask"])
def acts(request: pytest.FixtureRequest, store: Path, in_memory: xr.Dataset) -> xr.Dataset:
    """The same activations, in each form that users meet."""
    return (
        in_memory if request.param == "in memory" else open_store(store, chunks={} if request.param == "dask" else None)
    )


@pytest.fixture
def reads(monkeypatch: pytest.MonkeyPatch) -> list[tuple[str, int]]:
    """The name and the number of rows of each read from a shard."""
    seen, read = [], ShardReader.read

    def spy(self, name, slabs, rows, *rest):
        seen.append((name, len(rows)))
        read(self, name, slabs, rows, *rest)

    monkeypatch.setattr(ShardReader, "read", spy)
    return seen
