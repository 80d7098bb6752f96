import pandas as pd
import pytest
import torch
import xarray as xr

import workbench as wb
from tests.by_hand import close
from tests.tiny import random_ids

ROWS = [random_ids(1, length, seed)[0] for seed, length in enumerate([6, 3, 6])]
TABLE = pd.DataFrame({"clean": [row.tolist() for row in ROWS], "corrupt": "unused", "kind": ["a", "b\0", "a"]})


@torch.no_grad()
def last_logits(model):
    return torch.stack([model(row[None]).logits[0, -1] for row in ROWS])


def test_scores_under_an_ablation_equal_those_of_a_model_without_the_head(llama):
    hook, before = wb.ablate("attn_weighted_values", heads=[(1, 2)]), last_logits(llama)
    llama.train()
    plain = wb.score(llama, TABLE, wb.logit_diff([10, 11, 12], 20))
    metrics = wb.log_prob(5), wb.kl_divergence(), lambda logits: logits[:, -1].max(-1).values
    log_prob, divergence, own = (wb.score(llama, ROWS, metric, hooks=hook, batch_tokens=6) for metric in metrics)
    assert all(module.training for module in llama.modules())

    attention = llama.eval().model.layers[1].self_attn
    attention.o_proj.weight.data[:, 2 * attention.head_dim : 3 * attention.head_dim] = 0
    after = last_logits(llama)
    close(plain, before[range(3), [10, 11, 12]] - before[:, 20])
    close(log_prob, after.log_softmax(-1)[:, 5])
    close(own, after.max(-1).values)
    expected = (before.softmax(-1) * (before.log_softmax(-1) - after.log_softmax(-1))).sum(-1)
    assert divergence.values == pytest.approx(expected.numpy(), rel=0.05)
    assert plain["kind"].values.tolist() == ["a", "b\0", "a"]


def test_bad_requests(llama):
    with pytest.raises(ValueError, match="under hooks="):
        wb.score(llama, ROWS, wb.kl_divergence())
    with pytest.raises(ValueError, match="my_sample"):
        wb.score(llama, TABLE.assign(sample=1), wb.logit(1))


def test_patching_and_attribution_carry_the_labels_of_a_table_of_pairs(llama):
    pairs, metric = TABLE.assign(corrupt=[row.flip(0).tolist() for row in ROWS]), wb.logit(5)
    plain = wb.patch(llama, ROWS, [row.flip(0) for row in ROWS], "post_mlp", metric=metric)
    labelled = wb.patch(llama, TABLE, pairs.corrupt, "post_mlp", metric=metric)
    xr.testing.assert_identical(labelled.drop_vars("kind"), plain)
    paths = wb.path_patch(llama, pairs, pairs.corrupt, metric=metric, layers=3)
    for result in (labelled, paths, wb.attribute_logits(llama, pairs, metric)):
        assert result["kind"].values.tolist() == ["a", "b\0", "a"]
    with pytest.raises(ValueError, match="one table"):
        wb.patch(llama, pairs, pairs, "post_mlp", metric=metric)
    with pytest.raises(ValueError, match="my_head"):
        wb.patch(llama, pairs.assign(head=1), pairs.corrupt, "post_mlp", metric=metric)


def test_answers_that_a_file_gave_as_numbers_are_not_taken_for_token_ids(llama, tmp_path):
    (tmp_path / "sums.csv").write_text("text,answer,holds\n3+4=,7,true\n")
    sums = wb.read_prompts(tmp_path / "sums.csv")
    for column in ("answer", "holds"):
        with pytest.raises(ValueError, match="could be words or token ids"):
            wb.logit(sums[column])
    with pytest.raises(ValueError, match="and not True"):
        wb.score(llama, ROWS, wb.logit(sums.holds.to_numpy()))
