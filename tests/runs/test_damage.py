"""With one bit of any file flipped, a run gives the right values or names the damage."""

import random

import numpy as np
import pytest
import xarray as xr

import workbench as wb
from workbench.store import StoreError

VALUES = np.array([0.123, 4.56, 78.9], np.float32)


def flipped(file, bits):
    """Flip each bit in turn, and put it back afterwards."""
    content = file.read_bytes()
    file.chmod(0o644)
    for bit in bits:
        changed = bytearray(content)
        changed[bit // 8] ^= 1 << bit % 8
        file.write_bytes(changed)
        yield bit
    file.write_bytes(content)


def first_bit_of(values, file):
    return 8 * file.read_bytes().index(values.tobytes())


@pytest.mark.parametrize(
    ("pattern", "read"),
    [
        ("run.json", lambda run: run.config),
        ("log/*.jsonl", lambda run: run.history()),
        ("artifacts/index.jsonl", lambda run: run.artifacts),
    ],
)
def test_every_flipped_bit_of_a_json_file_is_refused(run, pattern, read):
    run.log(0, loss=0.5)
    run.log(1, loss=0.25, vector=VALUES)
    run.save("x", 1)
    (file,) = run.path.glob(pattern)
    for _ in flipped(file, range(8 * file.stat().st_size)):
        with pytest.raises(StoreError, match="damaged"):
            read(wb.open_run(run.path))


def test_logged_and_saved_values_are_right_or_refused(run):
    run.log(0, loss=0.5, text="hi", vector=VALUES)
    run.save("array", xr.DataArray(VALUES, {"word": ["a", "b", "c"]}))
    run.memmap("floats", 3)[:] = VALUES
    run.memmap("integers", 4, dtype="int32")[:3] = VALUES.view("int32")
    run.close()
    reads = {"log/*": lambda saved: saved.history().load()}
    reads |= {f"*/*-{name}-*": lambda saved, name=name: saved.load(name).load() for name in run.artifacts["name"]}
    for pattern, read in reads.items():
        (file,), expected = run.path.glob(pattern), read(run)
        for _ in flipped(file, range(start := first_bit_of(VALUES, file), start + 96, 19)):
            with pytest.raises(StoreError, match=file.name):
                read(wb.open_run(run.path))
        for _ in flipped(file, random.Random(0).sample(range(8 * file.stat().st_size), 40)):
            try:
                found = read(wb.open_run(run.path))
            except StoreError:
                continue
            xr.testing.assert_identical(found, expected)


def test_a_resumed_memmap_does_not_start_from_damaged_values(run):
    run.memmap("m", 3)[:] = VALUES
    run.close()
    (file,) = run.path.glob("artifacts/*.h5")
    for _ in flipped(file, [first_bit_of(VALUES, file)]):
        file.chmod(0o444)
        with pytest.raises(StoreError, match=file.name), wb.Run(run.config, resume=True) as resumed:
            resumed.memmap("m", 3)
        file.chmod(0o644)
    assert len(run.artifacts) == 1


def test_a_damaged_picture_is_refused(run):
    run.save("plot", wb.views.heatmap(xr.DataArray(np.eye(2), dims=["up", "across"])))
    for kind in ("png", "svg"):
        (file,) = run.path.glob(f"artifacts/*.{kind}")
        for _ in flipped(file, [4000]):
            with pytest.raises(StoreError, match=file.name):
                run.load("plot")
