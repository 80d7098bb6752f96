"""With one bit of any file flipped, a run gives the right values or names the damage."""

import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import workbench as wb
from workbench.store import StoreError, StoreWriter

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


def cut(file):
    file.chmod(0o644)
    file.write_bytes(file.read_bytes()[:-20])


@pytest.mark.parametrize(
    ("pattern", "harm"),
    [
        ("log/*.h5", cut),
        ("log", shutil.rmtree),
        ("artifacts/*-array-*", cut),
        ("artifacts/*-array-*", Path.unlink),
        ("artifacts/*-acts-v1", shutil.rmtree),
        ("artifacts/*-acts-v1/*.h5", cut),
    ],
)
def test_a_file_that_is_cut_or_missing_is_named_in_the_listing(run, pattern, harm):
    run.log(0, loss=0.5)
    run.save("array", VALUES)
    for _ in range(2):
        with StoreWriter(run.store("acts"), {}) as writer:
            writer.append(xr.Dataset({"x": ("sample", VALUES)}, {"sample": [0, 1, 2]}), "")
    run.store("never written")
    run.close()
    assert (run.damage, wb.list_runs(run)["status"].item()) == ([], "finished")
    (file,) = run.path.glob(pattern)
    harm(file)
    (row,) = wb.list_runs(run).to_dict("records")
    assert (row["status"], row["loss"], [row["error"]]) == ("damaged", 0.5, run.damage)
    assert str(file) in row["error"]
    if "-acts-" in pattern:
        with pytest.raises(OSError, match="acts-v1"):  # and not the version before it
            run.load("acts")
        statuses = wb.list_stores(run.path)["status"].tolist()
        assert statuses == ["finished", "damaged"][: 1 + (harm is cut)]


@pytest.mark.parametrize("session", range(3))
def test_a_log_without_one_of_its_segments_is_refused(session):
    for step in range(4):
        with wb.Run({}, resume=True) as run:
            run.log(step, {"loss": 1} if step < 3 else {})  # the last session leaves no segment
    assert run.history().sizes["step"] == 3
    (file := run.path / "log" / f"00{session}-000000.h5").unlink()
    for read in (run.history, lambda: wb.histories("runs"), lambda: wb.Run({}, resume=True).log(9, loss=1)):
        with pytest.raises(StoreError, match=f"{file.name} is missing"):
            read()
    assert [str(file) in message for message in run.damage] == [True]


def test_a_bad_line_of_the_index_leaves_the_other_versions(run):
    for value in range(3):
        run.save("x", value)
    run.close()
    index = run.path / "artifacts" / "index.jsonl"
    index.write_bytes(index.read_bytes().replace(b"x-v2", b"x-v7"))
    saved = wb.open_run(run.path)
    assert [saved.load("x", version).item() for version in saved.intact_artifacts["version"]] == [0, 1]
    assert ["index.jsonl" in message for message in saved.damage] == [True]
    for version in (None, 2):
        with pytest.raises(StoreError, match=r"index\.jsonl"):
            saved.load("x", version)


@pytest.mark.parametrize("is_sealed", [(False, False), (False, True), (True, False), (True, True)])
def test_a_reader_follows_a_run_that_is_deleted_and_started_again(tmp_path, is_sealed):
    reader, revisions = None, set()
    for name, value, closes in zip(("loss", "gain"), (1.0, 2.0), is_sealed, strict=True):
        with wb.Run({"optimizer": {"lr": None}}, tmp_path) as run:
            run.log(0, {name: value})
            run.save(name, value)
            if closes:
                run.close()
            reader = reader or wb.open_run(run.path)
            assert {key: x.item() for key, x in reader.history().items()} == {name: value}
            assert reader.artifacts["name"].tolist() == [name]
            assert (reader.started, reader.settings) == (run.info["started"], {"optimizer.lr": None})
            revisions.add(reader.revision)
        shutil.rmtree(run.path.parent)
    assert len(revisions) == 2
