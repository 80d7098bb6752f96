"""Every experiment takes `batch_tokens` and `progress`. tests/cluster runs the same calls on workers."""

import pytest
import torch
import xarray as xr

import workbench as wb
from workbench.features.dictionary import Dictionary

HOOK = wb.steer("post_mlp", torch.ones(64), 0, positions=-1)
EDGES = [("embed", "head 0.1 v"), ("head 0.1", "mlp 1"), ("mlp 1", "logits")]
FEATURES = wb.Features(Dictionary.random(64, 32, k=4), "post_mlp", 1)
CALLS = {
    "capture": lambda model, rows, **more: wb.capture(model, rows, "post_mlp", **more),
    "score": lambda model, rows, **more: wb.score(model, rows, wb.kl_divergence(), **more),
    "attribute_logits": lambda model, rows, **more: wb.attribute_logits(model, rows, wb.logit(5), **more),
    "logit_lens": lambda model, rows, **more: wb.logit_lens(model, rows, 5, **more)[["target_prob"]],
    "patch": lambda model, rows, **more: wb.patch(
        model, rows, others(rows), "post_act", "layer", metric=wb.logit(5), **more
    ),
    "path_patch": lambda model, rows, **more: wb.path_patch(model, rows, others(rows), metric=wb.logit(5), **more),
    "edge_attribution": lambda model, rows, **more: wb.edge_attribution(
        model, rows, others(rows), metric=wb.logit(5), positions={"first": 0, "last": -1}, **more
    ),
    "circuit_score": lambda model, rows, **more: wb.circuit_score(
        model, rows, others(rows), EDGES, metric=wb.logit(5), rest="mean", **more
    ),
    "evaluate_features": lambda model, rows, **more: wb.evaluate_features(model, FEATURES, rows, **more),
    "generate": lambda model, rows, **more: wb.generate(
        model, rows, capture="post_mlp", max_new_tokens=2, **more
    ).to_xarray(),
    "steering_sweep": lambda model, rows, **more: wb.steering_sweep(
        model, rows, "post_mlp", torch.ones(64), [0, 1], max_new_tokens=2, **more
    ),
}


def others(rows):
    return [[3, *row[1:]] for row in rows]


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_small_batches_change_nothing_and_progress_reaches_the_end(llama, call):
    rows, done = [[4, 5, 6], [4, 5, 7, 8], [9], [10, 11], [12, 13, 14]], []
    small = call(llama, rows, hooks=HOOK, batch_tokens=4, progress=done.append)
    xr.testing.assert_allclose(small, call(llama, rows, hooks=HOOK), atol=1e-4)
    assert (len(done) > 1, done[-1]) == (True, pytest.approx(1))
    with pytest.raises(ValueError, match="at least 1"):
        call(llama, rows, hooks=HOOK, batch_tokens=0)
