"""A tiny random model of any causal-LM type of the installed transformers."""

import torch
from transformers import AutoModelForCausalLM, PreTrainedConfig
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

ALL_TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCABULARY = 128
MOST_PARAMETERS = 30_000_000


def _each(value, names):
    return dict.fromkeys(names.split(), value)


# Whichever of these a config has are set.
SMALL = {
    **_each(VOCABULARY, "vocab_size vocab_size_per_layer_input"),
    **_each(64, "hidden_size n_embd d_model emb_dim embedding_dim embedding_size word_embed_proj_dim lru_width"),
    **_each(64, "attention_hidden_size input_embedding_size output_embedding_size mamba_d_ssm"),
    **_each(4, "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_blocks"),
    **_each(4, "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads"),
    **_each(4, "attention_heads linear_num_value_heads linear_num_heads swa_num_attention_heads index_n_heads"),
    **_each(2, "num_key_value_heads linear_num_key_heads swa_num_key_value_heads"),
    **_each(16, "head_dim d_head kv_channels v_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim"),
    **_each(16, "global_head_dim swa_head_dim index_head_dim kv_lora_rank q_lora_rank hidden_size_per_layer_input"),
    **_each(96, "intermediate_size n_inner ffn_dim d_ff dff d_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size"),
    **_each(96, "intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size"),
    **_each(24, "moe_intermediate_size expert_ffn_hidden_size shared_intermediate_size expert_intermediate_size"),
    **_each(24, "shared_expert_intermediate_size moe_shared_expert_intermediate_size"),
    **_each(6, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    **_each(2, "num_experts_per_tok moe_topk moe_k top_k_experts zero_expert_num"),
    **_each(1, "n_group topk_group first_k_dense_replace n_groups mamba_n_groups"),
    **_each(8, "qk_rope_head_dim qk_nope_head_dim rotary_dim state_size ssm_state_size mamba_d_state"),
    **_each(8, "chunk_size mamba_chunk_size mamba_n_heads mamba_num_heads"),
    **_each(16, "mamba_d_head mamba_head_dim"),
    **_each(6, "sliding_window window_size attention_chunk_size attention_window_size"),
    **_each(256, "max_position_embeddings n_positions max_seq_len"),
    **_each(0, "num_kv_shared_layers"),
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "is_decoder": True,
}
# What the settings above leave inconsistent, or leave without the kind of layer that is the point of the type.
PARTICULAR = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 10000.0, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 24, "moe_num_experts": 6, "moe_top_k": 2},
    },
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_head": 8},
    "gemma4_text": {"num_kv_shared_layers": 2, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": {"num_experts_per_token": 2, "layer_types": ["linear_attention", "full_attention"] * 2},
    "lfm2": {"full_attn_idxs": [1, 3]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 4},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 6, "attn_layer_period": 2, "attn_layer_offset": 0, "attention_hidden_size": 128},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2, "attention_hidden_size": 128},
    "zaya": {"num_experts_per_tok": 1},
}


def small_config(kind, **options):
    default = kind()
    fields = default.to_dict()
    settings = {name: value for name, value in SMALL.items() if name in fields}
    for name in ("sliding_window", "rotary_dim", "q_lora_rank"):
        if fields.get(name) is None:
            settings.pop(name, None)
    if "qk_rope_head_dim" in fields:  # latent attention
        settings["num_key_value_heads"] = 4
        settings.pop("head_dim", None)
    for name in kind.sub_configs:
        part = getattr(default, name, None)
        if isinstance(part, PreTrainedConfig):
            part = small_config(type(part)).to_dict()
            settings[name] = part
    return kind(**settings | PARTICULAR.get(kind.model_type, {}) | options)


def tiny_model(model_type, seed=0, attn_implementation=None, **options):
    config = small_config(CONFIG_MAPPING[model_type], **options)
    with torch.device("meta"):
        size = AutoModelForCausalLM.from_config(config).num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"the config does not shrink: {size:,} parameters")
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(config, attn_implementation=attn_implementation, dtype=torch.float32)
        # Default initialisation leaves attention uniform and norms idle, which would hide mistakes.
        for weight in model.parameters():
            if weight.ndim > 1:
                weight.normal_(std=0.12)
            else:
                weight.add_(torch.randn_like(weight) * 0.1)
    return model.eval()


def random_ids(rows, length, seed=0):
    return torch.randint(3, VOCABULARY - 8, (rows, length), generator=torch.Generator().manual_seed(seed))
