import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from tests.tiny import random_ids
from workbench.experiments.patching.running import _shares_of_cells
from workbench.features.dictionary import Dictionary

CLEAN, CORRUPT = ([random_ids(1, n, seed + i)[0].tolist() for i, n in enumerate((5, 3, 6, 3, 5))] for seed in (0, 9))
METRIC = wb.logit_diff([4, 5, 6, 7, 8], 9)
NOISE, STEER = wb.noise("post_tok_embeddings", 0.2, positions=1), wb.steer("pre_mlp", torch.ones(64))
SAE = wb.Features(Dictionary.random(64, 9, k=2), "post_mlp", layer=0)


def assert_same(actual, expected):
    xr.testing.assert_allclose(actual, expected, atol=5e-5)
    assert (actual.name, actual.attrs, actual.dims) == (expected.name, expected.attrs, expected.dims)


@pytest.mark.parametrize(
    ("variable", "over", "options"),
    [
        ("pre_block", ["position", "layer"], {}),
        ("pre_block", ["layer", "position"], {"batch_tokens": 8, "positions": [-1, 2, 0]}),
        ("attn_weighted_values", ["head"], {"layers": 0, "heads": [3, 0, 1], "metric": wb.kl_divergence()}),
        ("post_act", ["layer", "neuron"], {"method": "attribution", "batch_tokens": 8}),
        ("post_mlp", ["layer", "position"], {"method": "attribution", "steps": 2}),
        ("post_mlp", [], {"hooks": wb.steer("pre_mlp", torch.ones(64), strength=range(5))}),
        ("mlp_residual", ["layer", "position"], {"corrupt_hooks": NOISE, "window": 2}),
        ("pre_block", ["position"], {"hooks": STEER, "corrupt_hooks": NOISE, "positions": {"a": [0, 1], "b": -1}}),
        pytest.param(SAE, ["feature"], {}, id="features"),
        pytest.param(SAE, ["position", "feature"], {"method": "attribution", "features": [8, 1]}, id="chosen features"),
    ],
)
def test_a_sweep_on_workers_equals_one_process(client, model, variable, over, options):
    arguments, options = (model, CLEAN, CORRUPT, variable, over), {"metric": METRIC} | options
    assert_same(wb.patch(*arguments, **options, client=client), wb.patch(*arguments, **options))


def test_unequal_pairs_on_workers_equal_one_process(client, model):
    arguments, options = (model, CLEAN, CORRUPT[1:] + CORRUPT[:1], "pre_block"), {"metric": METRIC, "align": "end"}
    assert_same(wb.patch(*arguments, **options, client=client), wb.patch(*arguments, **options))


def test_a_circuit_of_features_on_workers_equals_one_process(client, model):
    arguments, options = (model, CLEAN, CORRUPT), {"metric": METRIC, "features": SAE}
    edges = wb.edge_attribution(*arguments, keep=3, **options, client=client)
    assert_same(edges, wb.edge_attribution(*arguments, keep=3, **options))
    some = edges[edges.edge % 5 > 0]
    assert_same(*(wb.circuit_score(*arguments, some, **options, client=where) for where in (client, None)))


def test_a_users_metric_gets_all_its_rows_together(client, model):
    answers, arguments = torch.arange(4, 10), (model, random_ids(6, 5), random_ids(6, 5, 1), "pre_block")
    options = {"metric": lambda logits: logits[range(6), -1, answers], "batch_tokens": 10}
    assert_same(wb.patch(*arguments, **options, client=client), wb.patch(*arguments, **options))


def test_path_patching_on_workers_equals_one_process(client, model):
    arguments, fractions = (model, CLEAN, CORRUPT, "query_states", [(1, 2)]), []
    there = wb.path_patch(*arguments, metric=METRIC, client=client, progress=fractions.append)
    assert_same(there, wb.path_patch(*arguments, metric=METRIC))
    assert fractions[-1] == pytest.approx(1)


@given(st.tuples(*[st.integers(1, 9)] * 3), st.sets(st.sampled_from(["layer", "position", "head"])), st.integers(1, 40))
def test_every_cell_is_dealt_once(shape, apart, count):
    sweep = type("Sweep", (), {"coords": ["layer", "position", "head"], "shape": shape})
    dealt = np.zeros(shape, int)
    for part in _shares_of_cells(sweep, apart, count):
        assert all(map(len, part))
        dealt[np.ix_(*part)] += 1
    assert (dealt == 1).all()
