"""The store against the plain alternatives, side by side: `python benchmarks/store.py [--folder DIR] [--shards N]`.

Rows are GPT-2's residual stream (768 float32 values) with the usual coordinates and a text label. Each comparison
alternates its sides, reports medians, and checks that both gave the same values. Reads come from a warm page cache.
"""

import argparse
import multiprocessing
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import xarray as xr

from workbench.store import StoreWriter, label_variable, open_store, shuffled_batches

HIDDEN, SAMPLE_TOKENS, PIECE_ROWS = 768, 100, 20_000  # a piece is 61 MB
REPEATS = 5
Row = tuple[str, str, str, str, str]


def make_piece(number: int, rows: int = PIECE_ROWS) -> xr.Dataset:
    rng = np.random.default_rng(number)
    sample, position = np.divmod(number * rows + np.arange(rows), SAMPLE_TOKENS)
    token_id = rng.zipf(1.2, rows) % 50_000
    columns = {
        "sample": sample,
        "position": position,
        "token_id": token_id,
        "token_text": np.array([f" word{token}" for token in token_id], object),
        "topic": np.array(["law", "sport"], object)[sample % 2],
    }
    coords = {"layer": [6]} | {name: label_variable("token", values) for name, values in columns.items()}
    return xr.Dataset({"post_mlp": (("layer", "token", "hidden"), rng.random((1, rows, HIDDEN), np.float32))}, coords)


def write_store(path: Path, pieces: Iterable[xr.Dataset]) -> None:
    with StoreWriter(path, {"model": "benchmark"}) as writer:
        for piece in pieces:
            writer.append(piece, "")


def race(*sides: Callable[[], object], before: Callable[[], object] = lambda: None) -> list[float]:
    """The median seconds of each side. The sides take turns, so that a busy moment hits them alike."""
    seconds: list[list[float]] = [[] for _ in sides]
    for _ in range(REPEATS):
        before()
        for side, times in zip(sides, seconds, strict=True):
            start = time.perf_counter()
            side()
            times.append(time.perf_counter() - start)
    return [statistics.median(times) for times in seconds]


def writing(folder: Path, pieces: list[xr.Dataset]) -> Row:
    """Leaves the store `acts` in the folder."""

    def write_raw() -> None:
        with (folder / "raw").open("wb") as file:
            for piece in pieces:
                file.write(piece.post_mlp.values.data)
            file.flush()
            os.fsync(file.fileno())

    def clear() -> None:
        shutil.rmtree(folder)
        folder.mkdir()
        os.sync()

    ours, raw = race(lambda: write_store(folder / "acts", pieces), write_raw, before=clear)
    assert np.array_equal(open_store(folder / "acts").post_mlp.values.ravel(), np.memmap(folder / "raw", np.float32))
    (folder / "raw").unlink()
    megabytes = sum(piece.post_mlp.nbytes for piece in pieces) / 1e6
    return (
        "Write",
        f"{megabytes / ours:,.0f} MB/s",
        f"raw synced file: {megabytes / raw:,.0f} MB/s",
        f"{raw / ours:.2f}x",
        "0.8x",
    )


def random_rows(folder: Path, pieces: list[xr.Dataset], batch_size: int) -> list[Row]:
    acts = open_store(folder / "acts")
    size = acts.sizes["token"]
    with h5py.File(folder / "contiguous.h5", "w") as file:
        contiguous = file.create_dataset(
            "post_mlp", data=np.concatenate([piece.post_mlp.values[0] for piece in pieces])
        )
        os.sync()

        def h5py_rows(rows: np.ndarray) -> np.ndarray:
            return contiguous[np.sort(rows)]  # h5py takes only ascending rows; it is not charged for unsorting them

        def batches(labels: str | tuple[()] = ()) -> Iterable:
            return shuffled_batches(acts, "post_mlp", batch_size=batch_size, labels=labels)

        array, picks = acts.post_mlp, []
        for (values, sample), (_, position) in zip(batches(labels="sample"), batches(labels="position"), strict=True):
            picks.append(rows := (sample * SAMPLE_TOKENS + position).numpy())
            assert np.array_equal(values.numpy()[np.argsort(rows)], h5py_rows(rows))
            assert np.array_equal(values.numpy(), array.isel(token=rows).values[0])
        shuffled, indexed, peer = race(
            lambda: sum(len(batch) for batch in batches()),
            lambda: sum(array.isel(token=rows).values.size for rows in picks),
            lambda: sum(h5py_rows(rows).size for rows in picks),
        )
    return [
        (
            f"Random rows, {batch_size:,} a batch: {name}",
            f"{size / ours:,.0f} rows/s",
            f"h5py: {size / peer:,.0f} rows/s",
            f"{peer / ours:.1f}x",
            "3x",
        )
        for name, ours in (("`shuffled_batches`", shuffled), ("`isel`", indexed))
    ]


def peak_megabytes(path: Path, shards: int) -> float:
    """This process's peak resident memory after writing a store, pooling it and drawing an epoch from it."""
    write_store(path, map(make_piece, range(shards)))
    acts = open_store(path)
    assert acts.wb.pool("mean").sizes["sample"] * SAMPLE_TOKENS == shards * PIECE_ROWS
    assert sum(len(batch) for batch in shuffled_batches(acts, "post_mlp", batch_size=4096)) == shards * PIECE_ROWS
    shutil.rmtree(path)
    # Not getrusage: its peak is inherited from the parent process.
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) / 1e3


def memory(folder: Path) -> Row:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        small, large = pool.map(peak_megabytes, [folder / "small", folder / "large"], [4, 40])
    return (
        "Peak memory: write, pool, shuffle",
        f"2.5 GB of data: {large:,.0f} MB",
        f"0.25 GB: {small:,.0f} MB",
        f"{large / small:.2f}x",
        "flat",
    )


def opening(folder: Path, shards: int) -> Row:
    write_store(folder / "many", (make_piece(number, SAMPLE_TOKENS) for number in range(shards)))
    [seconds] = race(lambda: open_store(folder / "many"))
    assert open_store(folder / "many").sizes["token"] == shards * SAMPLE_TOKENS
    return f"Open {shards:,} shards", f"{seconds * 1e3:.0f} ms", "", "", "100 ms for 1,000"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="where to write; needs 3 GB (default: the temporary folder)")
    parser.add_argument("--shards", type=int, default=1000, help="how many shards to open")
    options = parser.parse_args()
    print("| Measure | Store | Compared with | Ratio | Target |\n| --- | --- | --- | --- | --- |")

    def show(*rows: Row) -> None:
        print("\n".join(f"| {' | '.join(row)} |" for row in rows), flush=True)

    with tempfile.TemporaryDirectory(dir=options.folder) as temporary:
        folder = Path(temporary)
        pieces = [make_piece(number) for number in range(10)]
        show(writing(folder, pieces))
        for batch_size in (4096, 256):
            show(*random_rows(folder, pieces, batch_size))
        if Path("/proc/self/status").exists():
            show(memory(folder))
        show(opening(folder, options.shards))


if __name__ == "__main__":
    main()
