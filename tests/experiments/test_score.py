import pandas as pd
import pytest
import torch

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
