"""A spread of architectures. `python -m tests.architectures` runs them all."""

import pytest

import workbench as wb
from tests.architectures import compare, compare_generation
from tests.tiny import ALL_TYPES, tiny_model

PARALLEL = {"post_attn"}
EXPERTS = {"post_fc1", "post_act"}
NO_HEADS = {"query_states", "key_states", "value_states", "attn_weighted_values", "attn_probs"}
NO_HEADS |= {"pre_mask_attn_weights", "post_mask_attn_weights", "head_output"}
NO_MLP = {"pre_mlp", "mlp_residual", *EXPERTS}

# What each lacks, besides a router where it has no experts.
LACKS = {
    **dict.fromkeys(
        ["gpt2", "opt", "llama", "mistral", "qwen3", "phi3", "granite", "olmo2", "bert", "bart"], frozenset()
    ),
    **dict.fromkeys(["gemma2", "gemma3", "gemma4", "gemma4_text", "bloom", "gpt_neo", "mpt", "xglm"], frozenset()),
    **dict.fromkeys(["deepseek_v3", "nemotron_h", "jamba", "lfm2"], frozenset()),
    "falcon_h1": {"head_output"},  # a state-space layer shares attention's branch
    **dict.fromkeys(["gpt_neox", "gptj", "falcon", "cohere", "phi"], PARALLEL),
    **dict.fromkeys(["mixtral", "gpt_oss", "qwen3_next", "llama4_text"], EXPERTS),
    **dict.fromkeys(["mamba", "mamba2"], NO_HEADS | NO_MLP),
}
NOT_PLAIN = {"bert", "bart", "gemma4", "gemma4_text"}
ROUTED = {"deepseek_v3", "nemotron_h", "jamba", "mixtral", "gpt_oss", "qwen3_next", "llama4_text"}


@pytest.mark.parametrize("model_type", LACKS)
def test_architecture(model_type):
    assert model_type in ALL_TYPES
    model = tiny_model(model_type)
    described = wb.describe(model)
    assert described.missing.keys() == LACKS[model_type] | ({"router_logits"} if model_type not in ROUTED else set())
    assert all(described.missing.values())
    assert described.plain_stream == (model_type not in NOT_PLAIN)
    compare(model_type, model)
    compare_generation(model)
