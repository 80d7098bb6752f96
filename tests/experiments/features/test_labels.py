import pytest
import xarray as xr

import workbench as wb
from tests.tiny import random_ids, tiny_model
from workbench.features.dictionary import Dictionary


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_labels_of_neurons_belong_to_one_layer_of_one_model(llama):
    def stored(model, path, seed):
        return wb.capture(model, random_ids(1, 4, seed), "post_act", layers=[0, 1], to=path)

    acts = stored(llama, "a", 0)
    wb.feature_labels(acts.sel(layer=1))[7] = text = 'a\n"<b>" \ud800 日'
    assert wb.feature_labels(wb.top_examples(stored(llama, "b", 1), layers=1, features=[7])) == {7: text}
    assert wb.feature_labels(acts.sel(layer=0)) == {}
    assert wb.feature_labels(stored(wb.load(tiny_model("llama", seed=1)), "c", 0).sel(layer=1)) == {}
    with pytest.raises(ValueError, match="Each layer has labels of its own"):
        wb.feature_labels(acts)
    with pytest.raises(ValueError, match="only a store records"):
        wb.feature_labels(wb.capture(llama, random_ids(1, 4), "post_act", layers=[1]))


def test_a_label_is_for_one_of_the_dictionary_s_features(llama):
    sae = wb.Features(Dictionary.random(64, 9, k=3), "post_mlp", 1)
    acts = wb.capture(llama, random_ids(1, 4), [sae, "post_mlp"], layers=[1])
    wb.feature_labels(sae)[xr.DataArray(8)] = "last"
    assert wb.feature_labels(acts[sae.name])[xr.DataArray(8)] == "last"
    for owner in (sae, acts[sae.name]):
        with pytest.raises(ValueError, match="no feature 9"):
            wb.feature_labels(owner)[9] = "beyond"
    with pytest.raises(ValueError, match=r"Select one, as with acts\[\["):
        wb.feature_labels(acts)


def test_two_writers_keep_each_other_s_labels_even_after_a_kill(llama):
    acts = wb.capture(llama, random_ids(1, 4), "post_act", layers=[0], to="acts")
    first, second = wb.feature_labels(acts), wb.feature_labels(acts)
    first[1], second[2], first[3] = "one", "two", "three"
    with first.file.open("ab") as file:
        file.write(b'["0123')
    del second[1]
    first[2] = "again"
    assert first == second == wb.feature_labels(acts) == {2: "again", 3: "three"}
    with pytest.raises(TypeError, match="A label is text"):
        first[2] = None
