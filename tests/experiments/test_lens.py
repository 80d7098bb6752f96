import pytest
import torch

import workbench as wb
from tests.by_hand import close, variables_by_hand
from tests.tiny import random_ids, tiny_model

ROWS = [random_ids(1, length, seed)[0] for seed, length in enumerate([6, 3, 6])]
RIGHT, WRONG = [10, 11, 12], 20


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def test_each_layer_gets_its_own_norm_statistics(llama):
    lens = wb.logit_lens(llama, ROWS, RIGHT, top_k=3, batch_tokens=7)
    for sample, row in enumerate(ROWS):
        streams = torch.cat([variables_by_hand(llama, row)["post_mlp", layer] for layer in range(4)])
        probs, own = llama.lm_head(llama.model.norm(streams)).softmax(-1), lens.wb.select(sample=sample)
        close(own["top_id"], probs.topk(3).indices)
        close(own["top_prob"], probs.topk(3).values)
        close(own["target_prob"], probs[..., RIGHT[sample]])
        close(own["target_rank"], probs.argsort(-1, descending=True).argsort(-1)[..., RIGHT[sample]])


@pytest.mark.parametrize("kind", ["gpt2", "gemma2", "granite", "cohere", "bert", "bloom", "mamba", "gemma4_text"])
def test_the_lens_at_the_last_layer_is_the_models_output(kind):
    model = tiny_model(kind, **({"final_logit_softcapping": 0.5} if kind == "gemma2" else {}))
    lens = wb.logit_lens(model, ROWS, top_k=128, layers=-1)
    close(lens["top_logit"][0], torch.cat([model(row[None]).logits[0] for row in ROWS]).sort(descending=True).values)


def test_parts_equal_the_textbook_formula_on_gpt2():
    model = tiny_model("gpt2")
    parts, base = wb.attribute_logits(model, ROWS, wb.logit_diff(RIGHT, WRONG)), model.transformer
    for sample, row in enumerate(ROWS):
        x, direction = variables_by_hand(model, row), model.lm_head.weight[RIGHT[sample]] - model.lm_head.weight[WRONG]
        scale = (x["post_mlp", 3][0, -1].var(unbiased=False) + 1e-5).sqrt()
        share = lambda v, s=scale, d=direction: (v - v.mean(-1, keepdim=True)) / s * base.ln_f.weight @ d  # noqa: E731
        own = parts.sel(sample=sample)
        close(own["embedding"], share(x["pre_block", 0][0, -1]))
        for layer, block in enumerate(base.h):
            heads = torch.einsum(
                "hc,hcd->hd", x["attn_weighted_values", layer][0, :, -1], block.attn.c_proj.weight.view(4, 16, 64)
            )
            close(own["heads"][layer], share(heads))
            close(own["mlps"][layer], share(x["mlp_residual", layer][0, -1]))
        close(own["biases"], base.ln_f.bias @ direction + sum(share(block.attn.c_proj.bias) for block in base.h))
        close(own["total"], x["post_final_layer_norm", None][0, -1] @ direction)


@pytest.mark.parametrize(
    "kind", ["llama", "gemma2", "olmo2", "granite", "cohere", "mixtral", "jamba", "qwen3_next", "mamba", "minimax"]
)
def test_without_biases_the_parts_alone_sum_to_the_metric(kind):
    model = tiny_model(kind, **({"final_logit_softcapping": 0.5} if kind == "gemma2" else {}))
    parts = wb.attribute_logits(model, ROWS, wb.logit(RIGHT))
    expected = torch.stack([model(row[None]).logits[0, -1, token] for row, token in zip(ROWS, RIGHT, strict=True)])
    close(
        parts["heads"].sum(["layer", "head"])
        + (parts["mlps"] + parts["other_mixers"]).sum("layer")
        + parts["embedding"],
        expected,
    )
    close(parts["biases"], torch.zeros(3))


def test_what_cannot_be_split_or_read_is_refused(llama):
    with pytest.raises(ValueError, match="linear in the logits"):
        wb.attribute_logits(llama, ROWS, wb.log_prob(3))
    for kind, message in (("gemma4_text", "add more"), ("falcon_h1", "add more"), ("bert", "A gelu lies between")):
        with pytest.raises(ValueError, match=message):
            wb.attribute_logits(tiny_model(kind), ROWS, wb.logit(3))
    with pytest.raises(ValueError, match="residual stream"):
        wb.logit_lens(llama, ROWS, variable="post_act")


def test_a_masked_row_of_a_capture_has_no_likeliest_token(llama):
    acts = wb.capture(llama, ROWS, "post_mlp")
    whole, masked = (wb.logit_lens(llama, x, 5) for x in (acts, acts.where(acts["position"] > 0)))
    first = masked.wb.select(position=0)
    assert first["top_prob"].isnull().all()
    assert ((first["top_id"] == -1) & (first["top_text"] == "") & (first["target_rank"] == -1)).all()
    assert masked.wb.select(position=slice(1, None)).equals(whole.wb.select(position=slice(1, None)))
