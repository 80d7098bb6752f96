"""`top_examples` against its definition, written out token by token."""

import gc
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from tests.store.pieces import sparse_of
from tests.tiny import random_ids
from workbench.experiments.features import examples_blocks
from workbench.features.dictionary import Dictionary
from workbench.store import StoreWriter


def made_up(seed=0, samples=12, width=4, share=0.4, levels=None, longest=14):
    """With few words, so that passages repeat, and with `levels` so few values that they tie."""
    chance = np.random.default_rng(seed)
    lengths = chance.integers(1, longest, samples)
    shape, ids = (2, lengths.sum(), width), chance.integers(0, 3, lengths.sum())
    values = np.exp(chance.normal(0, 1.5, shape)) if levels is None else chance.integers(1, levels, shape)
    values = values * chance.choice([1, 0, -1], shape, p=[share, 0.9 - share, 0.1])
    along = {
        "sample": np.repeat(np.arange(samples), lengths),
        "position": np.concatenate(list(map(np.arange, lengths))),
        "sample_length": np.repeat(lengths, lengths),
        "token_id": ids,
        "token_text": np.array([f"<{each}>" for each in ids], object),
    }
    coords = {name: ("token", x) for name, x in along.items()} | {"layer": [3, 5], "neuron": np.arange(width)}
    return xr.Dataset({"post_act": (("layer", "token", "neuron"), values.astype(np.float32))}, coords)


def in_blocks_of(rows):
    return mock.patch.object(examples_blocks, "_MOST_ROWS", rows)


def check_feature(array, found, context):
    """`array` is one feature along `token`, and `found` its part of the result."""
    columns = (array[name].values.tolist() for name in ("sample", "position", "token_id", "token_text"))
    held = {(s, p): (x, i, text) for s, p, i, text, x in zip(*columns, array.values.tolist(), strict=True)}
    peaks = {}
    for (sample, position), (value, *_) in sorted(held.items()):
        around = [held.get((sample, position + d), (np.nan, -1, "")) for d in range(-context, context + 1)]
        values, ids, texts = zip(*around, strict=True)
        if value > 0 and np.nanargmax(values) == context:
            passage = ids[: context + 1] if ids[context - 1] >= 0 or position == 0 else (sample, position, "alone")
            peaks[sample, position] = value, passage, values, ids, texts
    best = {}
    for place in sorted(peaks, key=lambda place: -peaks[place][0]):
        best.setdefault(peaks[place][1], place)

    is_held, is_top = found["sample"].values >= 0, found["is_top"].values
    places = list(zip(found["sample"].values.tolist(), found["position"].values.tolist(), strict=True))
    shown = [place for place in places if place[0] >= 0]
    assert shown[: (is_held & is_top).sum()] == list(best.values())[: is_top.sum()]
    assert len({peaks[place][1] for place in shown}) == len(shown)
    assert (np.diff(found["value"].values[is_held]) <= 0).all()
    texts = found["vocab_text"].sel(vocab=found["context_id"]).values
    blank = np.nan, None, [np.nan] * (2 * context + 1), [-1] * (2 * context + 1), [""] * (2 * context + 1)
    value, _, values, ids, words = zip(*(peaks[place] if place[0] >= 0 else blank for place in places), strict=True)
    for name, expected in {"value": value, "context_value": values, "context_id": ids}.items():
        np.testing.assert_array_equal(found[name], expected)
    assert texts.tolist() == list(map(list, words))
    assert found["token_text"].values.tolist() == texts[:, context].tolist()

    active = array.values[array.values > 0]
    assert found["density"] == len(active) / len(array)
    assert found["maximum"] == active.max(initial=0)
    assert (
        found["histogram"].values.tolist()
        == np.histogram(active, np.arange(41) * found["bin_width"].item())[0].tolist()
    )
    assert not len(active) or found["histogram"].values[20:].any()


SELECTIONS = {
    "all": lambda acts, _: acts,
    "shuffled": lambda acts, chance: acts.isel(token=chance.permutation(acts.sizes["token"])),
    "with gaps": lambda acts, chance: acts.isel(token=np.flatnonzero(chance.random(acts.sizes["token"]) < 0.7)),
    "last tokens": lambda acts, _: acts.wb.select(sample=[7, 0, 3, 4], position=-1),
}


@settings(max_examples=20)
@given(
    seed=st.integers(0, 999),
    selection=st.sampled_from(list(SELECTIONS)),
    levels=st.sampled_from([None, 4]),
    sizes=st.fixed_dictionaries({"top": st.integers(1, 6), "spread": st.integers(0, 6), "context": st.integers(1, 4)}),
    rows=st.integers(5, 30),
)
def test_it_follows_its_definition_wherever_the_blocks_end(seed, selection, levels, sizes, rows):
    acts = SELECTIONS[selection](made_up(seed, levels=levels, width=3), np.random.default_rng(seed)).sel(layer=5)
    found = wb.top_examples(acts, **sizes)
    for neuron in range(3):
        check_feature(acts["post_act"].sel(neuron=neuron), found.sel(neuron=neuron), sizes["context"])
    with in_blocks_of(rows):
        xr.testing.assert_identical(wb.top_examples(acts, **sizes), found)
        held_sparse = acts.assign(post_act=acts["post_act"].copy(data=sparse_of(acts["post_act"].values)))
        assert held_sparse["post_act"].wb.is_sparse
        xr.testing.assert_identical(wb.top_examples(held_sparse, **sizes), found)


def test_the_weaker_examples_cover_the_range_below_the_strongest():
    acts = made_up(samples=4000, width=1, share=0.1).sel(layer=3, neuron=0)
    acts["post_act"] = acts["post_act"].clip(max=8) * np.linspace(0.9, 1, acts.sizes["token"], dtype=np.float32)
    with in_blocks_of(2000):
        found = wb.top_examples(acts, top=2, spread=8)
    weaker = found["value"].values[2:]
    assert np.floor(2 * np.log2(weaker)).tolist() == [5, 4, 3, 2, 1, 0, -1, -2]


def test_a_passage_that_comes_many_times_is_shown_once(llama):
    ids = random_ids(2, 6)
    found = wb.top_examples(wb.capture(llama, ids[[0] * 9 + [1]], "post_act", layers=[1]))
    assert found["value"].count("example").max() == 2


def test_layers_and_features_are_chosen_by_their_numbers():
    acts = made_up()
    whole = wb.top_examples(acts)
    check_feature(acts["post_act"].sel(layer=3, neuron=2), whole.sel(layer=3, neuron=2), 10)
    chosen = wb.top_examples(acts.isel(neuron=[1, 2, 3]), "post_act", layers=5, features=[3, 1])
    xr.testing.assert_identical(chosen, whole.sel(layer=[5], neuron=[3, 1]))
    xr.testing.assert_identical(wb.top_examples(acts["post_act"].sel(neuron=2)), whole.sel(neuron=2))


def test_a_dictionary_in_a_store_beside_a_wider_one(llama, tmp_path):
    narrow, wide = (wb.Features(Dictionary.random(64, 9 * layer, k=3), "post_mlp", layer) for layer in (1, 2))
    acts = wb.capture(llama, [random_ids(1, length)[0].tolist() for length in (30, 4, 17)], [narrow, wide], to=tmp_path)
    found = wb.top_examples(acts.wb.select(sample=[2, 0], position=slice(1, None)), narrow, context=3)
    assert found["density"].shape == (1, 9)
    own = acts[narrow.name].wb.select(sample=[0, 2], position=slice(1, None)).sel(layer=1, feature=4)
    check_feature(own.copy(data=own.values), found.sel(layer=1, feature=4), 3)
    xr.testing.assert_equal(wb.top_examples(own, context=3).value, found.value.sel(layer=1, feature=4))
    with pytest.raises(ValueError, match="another dictionary"):
        wb.top_examples(acts, wb.Features(wide.module, "post_mlp", 1, name=narrow.name))


def test_a_result_comes_back_from_a_run_and_is_drawn(tmp_path):
    acts = made_up()
    acts["post_act"].loc[{"neuron": 0}] = 0
    with wb.Run({}, tmp_path) as run:
        run.save("examples", found := wb.top_examples(acts))
    xr.testing.assert_identical(saved := wb.open_run(run.path).load("examples"), found)
    assert wb.views.visualizers(saved) == [wb.views.feature_examples]
    assert wb.views.feature_examples.dims_to_pick(saved) == ["layer", "neuron"]
    with pytest.raises(ValueError, match="one layer and one neuron at a time"):
        wb.views.feature_examples(saved)
    one = saved.sel(layer=5, neuron=1)
    words = [text.get_text() for text in wb.views.feature_examples(one).axes[0].texts]
    assert words == [f"<{each}>" for each in one["context_id"].values.ravel() if each >= 0]
    assert "active on 0% of" in wb.views.feature_examples(saved.sel(layer=5, neuron=0)).axes[0].get_title("left")


def write(path, acts, **options):
    with StoreWriter(path, {"weights": "abc"}, **options) as writer:
        for sample in np.unique(acts["sample"])[writer.samples :: 4]:
            writer.append(acts.wb.select(sample=slice(sample, sample + 4)), "digest")


def test_a_kept_result_is_used_until_the_store_changes(tmp_path):
    def kept(**options):
        reports = []
        found = wb.top_examples(tmp_path, keep=True, progress=reports.append, **options)
        xr.testing.assert_identical(found, wb.top_examples(wb.open_store(tmp_path), **options))
        return not reports

    acts = made_up()
    write(tmp_path, acts.wb.select(sample=slice(0, 8)))
    assert [kept(), kept(), kept(top=3), kept(layers=[3, 5])] == [False, True, False, True]
    write(tmp_path, acts, resume=True)
    assert [kept(), kept()] == [False, True]
    write(tmp_path, acts.assign(post_act=-acts["post_act"]), overwrite=True)
    assert [kept(), kept()] == [False, True]
    files = list(tmp_path.glob("examples/*.h5"))
    assert len(files) == 2
    for file in files:
        file.write_bytes(file.read_bytes()[:1000])
    assert [kept(), kept()] == [False, True]


def test_a_store_that_cannot_keep_the_result_still_gives_it(tmp_path):
    write(tmp_path, acts := made_up())
    (tmp_path / "examples").write_text("a file of the user's")
    with pytest.warns(UserWarning, match="could not be kept"):
        xr.testing.assert_equal(wb.top_examples(tmp_path, keep=True), wb.top_examples(acts))


def test_memory_does_not_grow_with_the_tokens(tmp_path, request):
    peaks = []
    gc.disable()  # it may come much later, so a block must go without it
    request.addfinalizer(gc.enable)
    for samples in (20, 160):
        write(path := tmp_path / str(samples), made_up(samples=samples, width=32, longest=200))
        acts = wb.open_store(path).sel(layer=3)
        with in_blocks_of(1000):
            tracemalloc.start()
            wb.top_examples(acts)
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda acts: xr.concat([acts, acts], "token"), {}, "position 0 of sample 0 twice"),
        (lambda acts: acts.wb.pool(), {}, "needs the coordinate 'sample' along 'token'"),
        (lambda acts: acts.assign(other=acts["post_act"]), {}, "Name one of: post_act, other"),
        (lambda acts: acts.isel(token=slice(0)), {}, "nothing to find"),
        (lambda acts: acts.where(acts < 1, np.inf), {}, "infinite"),
        (lambda acts: acts.sel(layer=3), {"layers": 3}, "only the dims"),
        (lambda acts: acts, {"variable": "post_ac"}, "Did you mean 'post_act'"),
        (lambda acts: acts, {"features": [1, 9]}, "no neuron 9"),
        (lambda acts: acts, {"features": []}, "is empty"),
        (lambda acts: acts, {"top": 0}, "top must be an integer from 1"),
        (lambda acts: acts, {"keep": True}, "the store's path"),
    ],
)
def test_refusals(change, options, message):
    with pytest.raises((ValueError, TypeError, KeyError), match=message):
        wb.top_examples(change(made_up()), **options)
