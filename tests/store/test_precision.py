"""Storage dtypes: exact rounding, float32 on the way out, and no silent infinity."""

import numpy as np
import pytest
import torch
import xarray as xr

from tests.store.pieces import assert_same, make_piece, make_pieces, write
from workbench.store import STORAGE_DTYPES, StoreWriter, narrow, open_store


def piece_of(values):
    return xr.Dataset({"post_mlp": (("token", "hidden"), values[None])}, {"sample": ("token", [0])})


@pytest.mark.parametrize("dtype", STORAGE_DTYPES)
def test_a_store_gives_what_narrow_gives(tmp_path, in_memory, dtype):
    acts = open_store(write(tmp_path / "acts", make_pieces(), dtype=dtype))
    assert_same(acts, narrow(in_memory, dtype))
    assert acts.post_mlp.dtype == ("float64" if dtype == "float64" else "float32")
    np.testing.assert_array_equal(acts.score, in_memory.score)  # labels are never rounded


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_rounding_is_torchs(dtype):
    rng = np.random.default_rng(0)
    values = rng.standard_normal(600_000, np.float32) * np.float32(10) ** rng.integers(-42, 4, 600_000, np.int8)
    ties = (values.view(np.uint32) & 0xFFFF0000 | 0x8000).view(np.float32)
    values = np.concatenate([values, ties, np.array([np.inf, -np.inf, np.nan, -0.0], np.float32)])
    expected = torch.from_numpy(values).to(getattr(torch, dtype)).float().numpy()
    np.testing.assert_array_equal(narrow(piece_of(values), dtype).post_mlp.values[0], expected, strict=True)


def test_every_bfloat16_round_trips_bit_for_bit(tmp_path):
    bits = np.arange(1 << 16, dtype=np.uint32) << 16
    path = write(tmp_path / "acts", [piece_of(bits.view(np.float32))], dtype="bfloat16")
    np.testing.assert_array_equal(open_store(path).post_mlp.values[0].view(np.uint32), bits)
    [shard] = path.glob("*.h5")
    assert shard.stat().st_size < 3 * bits.size
    np.testing.assert_array_equal(xr.load_dataset(shard, engine="h5netcdf").post_mlp[0], bits.view(np.float32))


def test_a_nan_stays_a_nan_whatever_its_payload():
    nans = np.array([0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF], np.uint32).view(np.float32)
    assert narrow(piece_of(nans), "bfloat16").post_mlp.isnull().all()


@pytest.mark.parametrize(
    ("dtype", "value", "remedy"),
    [
        ("float16", np.float32(-7e4), "'bfloat16' or 'float32'"),
        ("bfloat16", np.finfo(np.float32).max, "'float32'"),
        ("float32", np.float64(1e300), "'float64'"),
    ],
)
def test_overflow_is_an_error(tmp_path, dtype, value, remedy):
    piece = piece_of(np.array([np.inf, value], value.dtype))
    message = f"'post_mlp'.*infinity in {dtype}.*{remedy}"
    with pytest.raises(ValueError, match=message):
        narrow(piece, dtype)
    with pytest.raises(ValueError, match=message):
        write(tmp_path / "acts", [piece], dtype=dtype)


def test_narrow_leaves_its_input_alone():
    piece = make_piece([3])
    assert narrow(piece, "float16").attn_probs.attrs == {"past_end": 0.0}
    assert_same(piece, make_piece([3]))


def test_an_unknown_dtype_is_refused(tmp_path):
    with pytest.raises(ValueError, match="bfloat16, float64, not 'int8'"):
        StoreWriter(tmp_path / "acts", {}, dtype="int8")
