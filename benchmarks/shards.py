"""How a store's costs grow with its shards: `python benchmarks/shards.py [--shards 1000 10000]`.

None of these costs depends on a shard's values, so each has one sample of 100 tokens. The page cache is warm.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import prose
from cluster import local_client
from distributed import Client
from harness import MODELS, print_table
from store import SAMPLE_TOKENS, make_piece, race, write_store

import workbench as wb
from workbench.store import StoreWriter, open_store

HIDDEN = 8


def once(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def measure(path: Path, shards: int, client: Client) -> dict[str, str]:
    def resume() -> None:
        with StoreWriter(path, {"model": "benchmark"}, resume=True) as writer:
            assert writer.samples == shards

    def mean(**where: object) -> None:
        means.append(open_store(path, chunks={})["post_mlp"].mean("token").compute(**where))

    means: list[object] = []
    pieces = (make_piece(number, SAMPLE_TOKENS).isel(hidden=slice(HIDDEN)) for number in range(shards))
    seconds = {"write and commit": once(lambda: write_store(path, pieces))}
    (
        seconds["open"],
        seconds["open as Dask arrays"],
        seconds["check before resuming a finished store"],
        seconds["open, and read one sample"],
    ) = race(
        lambda: open_store(path),
        lambda: open_store(path, chunks={}),
        resume,
        lambda: open_store(path).wb.select(sample=shards // 2)["post_mlp"].values,
    )
    seconds["a mean by Dask's threads"] = once(lambda: mean(scheduler="threads"))
    seconds["a mean by two workers"] = once(lambda: mean(scheduler=client))
    np.testing.assert_allclose(*means, rtol=1e-5)
    (index,) = path.glob("*.jsonl")
    return {name: f"{each:,.3g} s" for name, each in seconds.items()} | {
        "index": f"{index.stat().st_size / 1e6:.1f} MB"
    }


def real_shard(path: Path) -> str:
    """The embeddings are as wide as any layer's stream, and take no time to compute."""
    acts = wb.capture(wb.load(MODELS["GPT-2"]), prose.passages(500), "post_tok_embeddings", to=path, progress=False)
    tokens = acts["token_id"].encoding["preferred_chunks"]["token"][0]
    size = min(path.glob("*.h5")).stat().st_size
    return f"A full shard of one GPT-2 layer: {tokens:,} tokens, {size / tokens:,.0f} bytes each"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, nargs="+", default=[1000, 10_000])
    counts = parser.parse_args().shards
    with ExitStack() as stack:
        folder, client = Path(stack.enter_context(tempfile.TemporaryDirectory())), local_client(stack, 2)
        print(real_shard(folder / "real"))
        _, *columns = (measure(folder / str(i), shards, client) for i, shards in enumerate([10, *counts]))
    rows = ([name, *(column[name] for column in columns)] for name in columns[0])
    print_table("Shards", ["", *(f"{shards:,} shards" for shards in counts)], rows)


if __name__ == "__main__":
    main()
