import workbench as wb
from tests.by_hand import close
from tests.tiny import random_ids, tiny_model


def test_heads_sum_to_attention_after_its_scale_is_changed():
    model = tiny_model("granite", residual_multiplier=0.3)
    for scale in (0.3, 2.0, 1):
        model.model.layers[1].residual_multiplier = scale
        acts = wb.capture(model, random_ids(1, 5), ["head_output", "attn_residual"], layers=1)
        close(acts["head_output"].sum("head").values, acts["attn_residual"].values)
