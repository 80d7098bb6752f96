"""After a flipped bit, every read is right or is refused with the file's name."""

import json
import warnings
from contextlib import contextmanager

import h5py
import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tests.store.pieces import ORIGIN, assert_same, make_piece, quick, write
from workbench.store import StoreError, StoreWriter, concat, narrow, open_store, shuffled_batches
from workbench.store.blocks import Blocks
from workbench.store.columns import Column
from workbench.store.single import Contents, seal_single, write_single


def piece(number, rows=60):
    """With rows that have a checksum each, rows that share one, and both forms of text."""
    made = make_piece([rows // 20] * 20, 20 * number, {"note": [f"a\0{n}" for n in range(20)]})
    rng = np.random.default_rng(number)
    return made.drop_vars(["scores", "model.norm"]).assign(
        wide=(("layer", "token", "neuron"), rng.standard_normal((2, rows, 128), np.float32)),
        narrow=(("layer", "token", "unit"), rng.standard_normal((2, rows, 25), np.float32)),
    )


@contextmanager
def flipped(file, byte, bit=6):
    def flip():
        with file.open("r+b") as stream:
            stream.seek(byte)
            value = stream.read(1)[0]
            stream.seek(byte)
            stream.write(bytes([value ^ 1 << bit]))

    flip()
    try:
        yield
    finally:
        flip()


def entries(path):
    [index] = path.glob("*.jsonl")
    return [json.loads(line) for line in index.read_bytes().splitlines()]


def is_refused(read, expected, file):
    try:
        found = read()
    except StoreError as error:
        message = str(error)
    else:
        assert_same(found, expected)
        assert found.attrs == expected.attrs
        return False
    assert file.name in message
    return True


def landmarks(file):
    """Where each array, text table and list of checksums begins, according to HDF5, and the file's end."""
    found = [file.stat().st_size - back for back in (17, 150, 1500)]
    with h5py.File(file) as h5:
        h5.visititems(lambda _, x: found.append(x.id.get_offset()) if isinstance(x, h5py.Dataset) else None)
    return [offset for offset in found if offset is not None]


def places_to_flip(file, rng, count):
    """Anywhere, but half of them near the small parts, which chance alone would seldom hit."""
    size = file.stat().st_size
    places = rng.integers(size, size=count)
    if file.suffix == ".h5":
        places[::2] = rng.choice(landmarks(file), len(places[::2])) + rng.integers(17, size=len(places[::2]))
    return zip(places.tolist(), rng.integers(8, size=count).tolist(), strict=True)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_flipped_bit_anywhere_in_a_store(tmp_path, dtype):
    pieces, rng = [narrow(piece(0), dtype), narrow(piece(1, 80), dtype)], np.random.default_rng(0)
    path = write(tmp_path / "acts", pieces, dtype=dtype)
    expected = concat(pieces).assign_attrs(open_store(path).attrs)
    shards = sorted(path.glob("*.h5"))
    for file in [path / "manifest.json", *path.glob("*.jsonl"), *shards]:
        refusals = 0
        for byte, bit in places_to_flip(file, rng, 30):
            rows = rng.integers(140, size=rng.choice([3, 200]))
            with flipped(file, byte, bit):
                refused = is_refused(lambda: open_store(path).load(), expected, file)
                is_refused(lambda: open_store(path).isel(token=rows).load(), expected.isel(token=rows), file)  # noqa: B023
                if file in shards:
                    with warnings.catch_warnings(action="ignore"):
                        rest = open_store(path, skip_damaged=True)
                    assert_same(
                        rest,
                        pieces[1 - shards.index(file)]
                        if refused and file == shards[0]
                        else expected.isel(token=slice(60 if refused else None)),
                    )
            refusals += refused
        assert refusals >= (15 if file in shards else 30)


def test_a_flipped_bit_anywhere_in_a_single_file(tmp_path):
    file, rng = tmp_path / "single.h5", np.random.default_rng(0)
    expected = piece(0).assign(scalar=1.5, times=("time", np.arange(3).astype("M8[s]")))
    write_single(file, expected)
    refusals = 0
    for byte, bit in places_to_flip(file, rng, 150):
        part = {"token": rng.integers(60, size=2), "neuron": slice(3, 90, 7)}
        with flipped(file, byte, bit):
            refusals += is_refused(lambda: Contents.read(file).dataset().load(), expected, file)
            is_refused(lambda: Contents.read(file).dataset().isel(part).load(), expected.isel(part), file)  # noqa: B023
    assert refusals >= 75


def test_a_single_file_that_is_cut_short_is_refused(tmp_path):
    write_single(file := tmp_path / "single.h5", piece(0))
    content = file.read_bytes()
    for size in (len(content) - 1, len(content) // 2, 5, 0):
        file.write_bytes(content[:size])
        with pytest.raises(StoreError, match=r"single\.h5 is damaged"):
            Contents.read(file)


READS = {
    "all": lambda path, name: open_store(path)[name].values,
    "a run": lambda path, name: open_store(path)[name][1, 65:75].values,
    "a few rows": lambda path, name: open_store(path)[name][1, [70, 3, 139]].values,
    "many rows": lambda path, name: open_store(path)[name][:, ::-1][:, np.arange(140) % 9 != 0].values,
    "dask": lambda path, name: open_store(path, chunks={})[name].mean().compute(),
    "batches": lambda path, name: list(shuffled_batches(path, name, batch_size=16)),
    "pooled": lambda path, name: open_store(path)[[name]].wb.pool("mean"),
}


@pytest.mark.parametrize("name", ["wide", "narrow"])
def test_every_way_of_reading_refuses_a_damaged_value(tmp_path, name):
    path = tmp_path / "acts"
    with StoreWriter(path, ORIGIN) as writer, writer.drop_box() as box:
        writer.append(piece(0), "")
        writer.adopt(box, box.write(piece(1, 80)), "")
    entry, row_bytes = entries(path)[1], piece(0)[name][0, 0].nbytes
    with flipped(path / entry["file"], entry["arrays"][name][1] + (80 + 10) * row_bytes + 3):  # layer 1, token 70
        for read in READS.values():
            with pytest.raises(StoreError, match=f"{entry['file']} is damaged: values of '{name}'"):
                read(path, name)
        np.testing.assert_array_equal(open_store(path)[name][0, 60:], piece(1, 80)[name][0])


def test_rows_far_apart_are_verified(tmp_path):
    values = np.random.default_rng(0).random((3000, 64), np.float32)
    path = write(tmp_path / "acts", [xr.Dataset({"x": (("sample", "hidden"), values)}, {"sample": range(3000)})])
    np.testing.assert_array_equal(open_store(path)["x"][[0, 2999]], values[[0, 2999]])
    [entry] = entries(path)
    with flipped(path / entry["file"], entry["arrays"]["x"][1] + 2999 * 256), pytest.raises(StoreError):
        open_store(path)["x"][[0, 2999]].load()


def test_a_shard_in_the_place_of_another_is_refused(tmp_path):
    one, other = sorted(write(tmp_path / "acts", [piece(0), piece(1)]).glob("*.h5"))
    other.write_bytes(one.read_bytes())
    with pytest.raises(StoreError, match=other.name):
        open_store(tmp_path / "acts")["wide"].load()


def test_an_unfinished_store_with_a_damaged_value_is_not_resumed(tmp_path):
    path = tmp_path / "acts"
    with pytest.raises(ZeroDivisionError), StoreWriter(path, ORIGIN) as writer:  # noqa: PT012
        writer.append(piece(0), "")
        raise ZeroDivisionError
    [entry] = entries(path)
    with flipped(path / entry["file"], entry["arrays"]["wide"][1]), pytest.raises(StoreError, match=entry["file"]):
        write(path, [piece(1)], resume=True)
    assert_same(open_store(write(path, [piece(1)], resume=True)), concat([piece(0), piece(1)]))


@quick(150)
@given(data=st.data(), shape=arrays.array_shapes(min_dims=1, max_dims=3, max_side=9), block=st.integers(4, 70))
def test_an_index_touches_every_block_that_it_reads(data, shape, block):
    index = data.draw(
        arrays.basic_indices(shape, allow_newaxis=True)
        | arrays.integer_array_indices(shape)
        | arrays.arrays(bool, shape[:2])
        | st.lists(st.integers(-shape[-1], shape[-1] - 1), min_size=1).map(lambda picks: (..., picks))
    )
    offsets = 4 * np.arange(np.prod(shape)).reshape(shape)
    if (read := np.ravel(offsets[index])).size:
        touched = Blocks(0, 4 * offsets.size, block, 0, 0).touched(shape, index)
        assert {*(read // block), *((read + 3) // block)} <= set(touched) <= set(range(-(-4 * offsets.size // block)))


def test_a_read_of_a_single_file_verifies_little_beyond_itself():
    assert len(Blocks(0, 4 * 10**12, 1 << 14, 0, 0).touched((10**12,), slice(10**9, 10**9 + 10))) <= 2
    assert len(Blocks(0, 4 * 10**12, 1 << 14, 0, 0).touched((10**6, 10**6), ([1, 5], [7, 10**5]))) <= 4


def test_an_array_that_is_filled_in_place_is_verified_once_it_is_sealed(tmp_path):
    file, zeros = tmp_path / "single.h5", np.broadcast_to(np.float32(0), (3, 5000))
    write_single(file, xr.Dataset({"x": (("a", "b"), zeros)}, {"a": [4, 5, 6]}), {"x": Column("float32", zeros)})
    placed = Contents.read(file).arrays["x"]
    for row in (0, 2):  # the second time, the file had been sealed
        placed.mapped("r+")[row] = 7
        assert placed[row, 0] == 7
        with flipped(file, Contents.read(file).arrays["a"].place[1]), pytest.raises(StoreError, match=file.name):
            Contents.read(file).dataset()
        seal_single(file)
    np.testing.assert_array_equal(placed[:, -1], [7, 0, 7])
    np.testing.assert_array_equal(xr.load_dataset(file, engine="h5netcdf")["x"][:, -1], [7, 0, 7])
    with flipped(file, placed.place[1] + 3):
        for read in (lambda: placed[0, 0], placed.mapped, lambda: placed.mapped("r+")):
            with pytest.raises(StoreError, match=file.name):
                read()
