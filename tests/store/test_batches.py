"""Shuffled batches: each row once, with its own labels, from every form of activations."""

import numpy as np
import pytest
import torch
import xarray as xr

from tests.store.pieces import make_pieces, write
from workbench.store import open_store, shuffled_batches


@pytest.mark.parametrize("width", [4, 800_000])  # of the wide rows, only one batch is read at a time
@pytest.mark.parametrize("form", [xr.Dataset.copy, xr.Dataset.load, lambda acts: acts.chunk(token=6)])
def test_each_row_comes_once_with_its_labels(store, in_memory, form, width):
    columns = np.arange(width) * 4 // width
    acts = form(open_store(store).sel(layer=[5]).isel(hidden=columns))
    epoch = list(shuffled_batches(acts, "post_mlp", batch_size=5, layer=5, labels=["sample", "position", "topic"]))
    assert [tuple(batch[0].shape) for batch in epoch] == [(5, width), (5, width), (5, width), (2, width)]
    seen = set()
    for batch in epoch:
        for values, sample, position, topic in zip(*batch, strict=True):
            row = in_memory.wb.select(sample=int(sample), position=int(position))
            assert torch.equal(values, torch.from_numpy(row.post_mlp.values[1, 0, columns]))
            assert topic == row.topic.item()
            seen.add((int(sample), int(position)))
    assert len(seen) == 17


def test_the_seed_alone_decides_the_order(store, in_memory):
    def rows(acts, **options):
        return torch.cat(list(shuffled_batches(acts, "post_mlp", **options)))

    first, second = rows(store, batch_size=4, epochs=2).split(17)
    assert first.shape == (17, 2, 4)
    assert torch.equal(first, rows(in_memory, batch_size=7))
    assert not torch.equal(first, second)
    assert not torch.equal(first, rows(str(store), batch_size=4, seed=1))
    assert torch.equal(first[:16], rows(store, batch_size=4, drop_last=True))


def test_several_variables_come_with_the_same_rows(acts):
    names = ["post_mlp", "unreduced_loss"]
    epoch = list(shuffled_batches(acts, names, batch_size=5, layer=5, labels="sample"))
    for place, (name, layer) in enumerate(zip(names, [5, None], strict=True)):
        alone = torch.cat(list(shuffled_batches(acts, name, batch_size=17, layer=layer)))
        np.testing.assert_array_equal(torch.cat([batch[place] for batch in epoch]), alone, strict=True)
    assert {len(batch) for batch in epoch} == {3}
    assert isinstance(next(shuffled_batches(acts, ["post_mlp"], batch_size=5)), tuple)


def test_a_batch_draws_on_the_whole_store(tmp_path):
    path = write(tmp_path / "acts", [piece[["post_mlp"]] for piece in make_pieces([[100]] * 8)])
    wide = open_store(path).isel(hidden=np.zeros(20_000, int))  # so that only one batch is read at a time
    _, samples = next(shuffled_batches(wide, "post_mlp", batch_size=100, labels="sample"))
    assert len(samples.unique()) == 8


def test_selections_and_pooled_activations(acts):
    for source in (acts.wb.select(position=-1), acts.wb.pool("mean")):
        [(values, samples)] = shuffled_batches(source.sel(layer=[2]), "post_mlp", batch_size=9, labels="sample")
        np.testing.assert_array_equal(values, source.post_mlp.values[0, samples], strict=True)
    assert next(shuffled_batches(acts, "post_mlp", batch_size=3, layer=[5])).shape == (3, 1, 4)
    assert next(shuffled_batches(acts["unreduced_loss"], "unreduced_loss", batch_size=3)).shape == (3,)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"variable": "post_mpl"}, "Did you mean 'post_mlp'"),
        ({"variable": ["post_mlp", "post_mpl"]}, "Did you mean 'post_mlp'"),
        ({"variable": []}, "No variable is named"),
        ({"labels": "topics"}, "Did you mean 'topic'"),
        ({"layer": 3}, "no layer 3.*2, 5"),
        ({"variable": "model.norm", "layer": 2}, "no layer 2"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
    ],
)
def test_bad_arguments_fail_at_the_call(in_memory, options, message):
    with pytest.raises((KeyError, ValueError), match=message):
        shuffled_batches(in_memory, **{"variable": "post_mlp", "batch_size": 2, **options})
