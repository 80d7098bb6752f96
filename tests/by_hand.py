"""GPT-2, OPT, GPT-NeoX and Llama written out in plain torch, from their weights: the oracle for every variable.

`at(name, layer, x)` is called on each variable, and what it returns goes on.
"""

import torch
import torch.nn.functional as F


def rotate(x, fraction):
    size = int(x.shape[-1] * fraction)
    angles = torch.arange(x.shape[2])[:, None] * 10000.0 ** (-torch.arange(0, size, 2) / size)
    a, b, rest = x[..., : size // 2], x[..., size // 2 : size], x[..., size:]
    return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin(), rest], -1)


def heads(x):
    return x.unflatten(-1, (-1, 16)).transpose(1, 2)


def parts(model):
    """Positions, blocks and the final norm; for a block: norm, q k v, scale, projection, norm, fc1, act, fc2."""
    kind, base = model.config.model_type, model.base_model
    if kind == "gpt2":

        def block(b):
            qkv = lambda x: map(heads, b.attn.c_attn(x).chunk(3, -1))  # noqa: E731
            act = lambda x, _: F.gelu(x, approximate="tanh")  # noqa: E731
            return b.ln_1, qkv, 0.25, b.attn.c_proj, b.ln_2, b.mlp.c_fc, act, b.mlp.c_proj

        return base.wpe.weight, map(block, base.h), base.ln_f
    if kind == "opt":

        def block(b):
            a = b.self_attn
            qkv = lambda x: map(heads, (a.q_proj(x) / 4, a.k_proj(x), a.v_proj(x)))  # noqa: E731
            return b.self_attn_layer_norm, qkv, 1, a.out_proj, b.final_layer_norm, b.fc1, lambda x, _: x.relu(), b.fc2

        return base.decoder.embed_positions.weight[2:], map(block, base.decoder.layers), base.decoder.final_layer_norm
    if kind == "gpt_neox":

        def block(b):
            def qkv(x):
                q, k, v = b.attention.query_key_value(x).unflatten(-1, (4, 48)).transpose(1, 2).chunk(3, -1)
                return rotate(q, 0.25), rotate(k, 0.25), v

            mlp = b.mlp.dense_h_to_4h, lambda x, _: F.gelu(x), b.mlp.dense_4h_to_h
            return b.input_layernorm, qkv, 0.25, b.attention.dense, b.post_attention_layernorm, *mlp

        return torch.zeros(256, 1), map(block, base.layers), base.final_layer_norm

    def block(b):
        a = b.self_attn
        qkv = lambda x: (rotate(heads(a.q_proj(x)), 1), rotate(heads(a.k_proj(x)), 1), heads(a.v_proj(x)))  # noqa: E731
        mlp = b.mlp.gate_proj, lambda gate, x: F.silu(gate) * b.mlp.up_proj(x), b.mlp.down_proj
        return b.input_layernorm, qkv, 0.25, a.o_proj, b.post_attention_layernorm, *mlp

    return torch.zeros(256, 1), map(block, base.layers), base.norm


def by_hand(model, ids, at=lambda name, layer, x: x):
    """The logits and the mean loss."""
    positions, blocks, final_norm = parts(model)
    length = ids.shape[1]
    x = at("post_tok_embeddings", None, model.get_input_embeddings().weight[ids])
    x = at("post_pos_embeddings", None, x + positions[:length])
    for layer, (norm1, qkv, scale, project, norm2, fc1, act, fc2) in enumerate(blocks):
        x = at("pre_block", layer, x)
        states = zip(("query", "key", "value"), qkv(at("pre_attn", layer, norm1(x))), strict=True)
        q, k, v = (at(f"{name}_states", layer, tensor) for name, tensor in states)
        k, v = (tensor.repeat_interleave(4 // tensor.shape[1], 1) for tensor in (k, v))
        scores = at("pre_mask_attn_weights", layer, q @ k.mT * scale)
        scores = scores.masked_fill(torch.ones(length, length).triu(1).bool(), torch.finfo(torch.float32).min)
        probs = at("attn_probs", layer, at("post_mask_attn_weights", layer, scores).softmax(-1))
        weighted = at("attn_weighted_values", layer, probs @ v)
        matrix = project.weight if model.config.model_type == "gpt2" else project.weight.T
        by_head = at("head_output", layer, weighted @ matrix.reshape(4, 16, -1))
        middle = x + at("attn_residual", layer, by_head.sum(1) + (0 if project.bias is None else project.bias))
        if model.config.model_type != "gpt_neox":
            x = middle = at("post_attn", layer, middle)
        normed = at("pre_mlp", layer, norm2(x))
        neurons = at("post_act", layer, act(at("post_fc1", layer, fc1(normed)), normed))
        x = at("post_mlp", layer, middle + at("mlp_residual", layer, fc2(neurons)))
    logits = at(
        "logits", None, at("post_final_layer_norm", None, final_norm(x)) @ model.get_output_embeddings().weight.T
    )
    losses = F.cross_entropy(logits[:, :-1].mT, ids[:, 1:], reduction="none")
    return logits, at("unreduced_loss", None, losses).mean()


def variables_by_hand(model, ids, at=lambda name, layer, x: x):
    """Every variable, by (name, layer)."""
    found = {}

    def keep(name, layer, x):
        found[name, layer] = at(name, layer, x)
        return found[name, layer]

    with torch.no_grad():
        by_hand(model, torch.as_tensor(ids).view(-1, torch.as_tensor(ids).shape[-1]), keep)
    return found


def close(actual, expected, tolerance=2e-4):
    actual, expected = (
        torch.tensor(x.values) if hasattr(x, "dims") else torch.as_tensor(x) for x in (actual, expected)
    )
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, equal_nan=True, check_dtype=False)
