"""Joining pieces, in memory and on disk alike: ragged keys, labels of every kind, and plain netCDF."""

import numpy as np
import pytest
import xarray as xr
from hypothesis import example, given
from hypothesis import strategies as st

from tests.store.pieces import assert_same, make_piece, make_pieces, quick, write
from workbench.store import concat, open_store

AWKWARD = ["", "\0", "a\0b", "a\0c", "end\0", "\udcc3", "\ud83d\ude00", "😀", "\\x00", "long " * 2000, " \n", "NaN"]
any_text = st.text(st.characters(exclude_categories=()) | st.sampled_from("\0\\\udc80"), max_size=6)


@pytest.fixture(params=["concat", "store"])
def join(request, tmp_path):
    return concat if request.param == "concat" else lambda pieces: open_store(write(tmp_path / "joined", pieces))


def labelled(*values):
    return [make_piece([2], number, {"label": [value]}) for number, value in enumerate(values)]


def test_keys_past_a_pieces_width_read_as_past_end(join):
    pieces = make_pieces()
    joined = join(pieces)
    for name, fill in (("attn_probs", 0.0), ("scores", np.nan)):
        padded = [piece[name].pad(key=(0, 5 - piece.sizes["key"]), constant_values=fill) for piece in pieces]
        np.testing.assert_array_equal(joined[name], np.concatenate(padded, axis=1), strict=True)


def test_one_piece_is_not_copied():
    piece = make_piece([3, 2])
    joined = concat([piece])
    assert joined.identical(piece)
    assert np.shares_memory(joined.attn_probs.values, piece.attn_probs.values)


def test_pooled_pieces_join_to_the_pooled_whole(join, in_memory):
    joined = join([piece.wb.pool("mean") for piece in make_pieces()])
    assert_same(joined, in_memory.wb.pool("mean"))
    assert joined.sel(sample=3).topic == "topic 1"


@quick(12)
@given(st.lists(any_text, min_size=2, max_size=5))
@example(AWKWARD)
@example(["", ""])
@example(["plain", "\0"])
def test_any_text_round_trips(tmp_path_factory, texts):
    folder = tmp_path_factory.mktemp("text")
    pieces = [
        make_piece([2] * len(part), first, {"label": part})[["post_mlp"]]
        for first, part in ((0, texts[:1]), (1, texts[1:]))
    ]
    for acts in (concat(pieces), open_store(write(folder / "acts", pieces))):
        assert acts.label.values[::2].tolist() == texts
        assert acts.wb.pool("mean").label.values.tolist() == texts
        assert acts.wb.by_sample().label.values.tolist() == texts
        assert acts.wb.select(position=-1).label.values.tolist() == texts
    acts.to_netcdf(folder / "plain.nc")
    assert xr.load_dataset(folder / "plain.nc").label.values[::2].tolist() == texts


def test_plain_netcdf_reads_back_identical(join, tmp_path):
    note = np.array(["\0é\0"] * 8, object)
    acts = join([piece.assign_coords(note=("token", note[: piece.sizes["token"]])) for piece in make_pieces()])
    for number, result in enumerate([acts, acts.wb.by_sample(), acts.wb.pool("mean")]):
        result.to_netcdf(tmp_path / f"{number}.nc")
        xr.testing.assert_identical(xr.load_dataset(tmp_path / f"{number}.nc"), result)


def test_any_text_can_name_a_label(tmp_path):
    names = ["train/loss", "two words", "..", "", "%2F", "/", "意味", "a\0b", "\udc80", ".tables", ".chars1", "é" * 300]
    piece = make_piece([2, 1], labels={name: [name, "x"] for name in names})
    path = write(tmp_path / "a ? [b] * é\udc80", [piece])
    assert_same(open_store(path), piece)
    with next(path.glob("*.h5")).open("rb") as shard:
        assert len(xr.load_dataset(shard, engine="h5netcdf").coords) == len(piece.coords)


@pytest.mark.parametrize(
    ("values", "dtype"), [((1, 0.5), float), ((0.5, 2**53), float), ((True, 2), int), ((False, 2, np.nan), float)]
)
def test_labels_are_promoted_where_nothing_is_lost(join, values, dtype):
    np.testing.assert_array_equal(join(labelled(*values)).label, np.repeat(np.array(values, dtype), 2), strict=True)


@pytest.mark.parametrize("values", [(1, "a"), ("a", 0.5), (2**53 + 1, 1, 0.5), (0.5, -(2**53) - 1)])
def test_labels_that_no_type_holds_are_refused(join, values):
    with pytest.raises(TypeError, match=r"'label'.*Convert its values"):
        join(labelled(*values))


def test_a_label_of_other_objects_is_refused(join):
    with pytest.raises(TypeError, match="'label' holds None"):
        join(labelled(None))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda piece: piece.drop_vars("topic"), "only some have.*topic"),
        (lambda piece: piece.assign_coords(layer=[2, 6]), r"'layer' is \[2, 5\] in earlier"),
        (lambda piece: piece.isel(hidden=slice(2)), "'hidden' has size 4 in earlier"),
    ],
)
def test_pieces_that_do_not_fit_are_refused(join, change, message):
    first, second, _ = make_pieces()
    with pytest.raises(ValueError, match=message):
        join([first, change(second)])
