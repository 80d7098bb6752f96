"""Edge attribution as it is defined, batched, in plain torch: each receiver has its own copy of the stream.

It reads only the last position's two logits, as the workbench does. It knows GPT-2 and the Llama family.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb


class Pass:
    """`outputs` are the senders' (batch, position, sender, hidden), and `copies` the receivers' streams."""

    def __init__(self, model: Any, ids: Tensor) -> None:
        self.outputs: list[Tensor] = []
        self.copies: list[tuple[Tensor, int]] = []  # each with the number of senders before it
        self.last = (self._gpt2 if model.config.model_type == "gpt2" else self._llama)(model, ids)

    def _copied(self, stream: Tensor, count: int) -> Tensor:
        copies = stream[:, :, None].expand(-1, -1, count, -1)
        self.copies.append((copies, sum(output.shape[2] for output in self.outputs)))
        return copies

    def _sent(self, outputs: Tensor) -> Tensor:
        self.outputs.append(outputs)
        return outputs.sum(2)

    def _gpt2(self, model: Any, ids: Tensor) -> Tensor:
        body, heads = model.transformer, model.config.n_head
        x = self._sent((body.wte(ids) + body.wpe.weight[: ids.shape[1]])[:, :, None].requires_grad_())
        for block in body.h:
            into, out = block.attn.c_attn, block.attn.c_proj
            normed = block.ln_1(self._copied(x, 3 * heads))
            states = torch.einsum("bnhd,dhc->bhnc", normed, into.weight.unflatten(1, (3 * heads, -1)))
            states = states + into.bias.view(3 * heads, 1, -1)
            weighted = F.scaled_dot_product_attention(*states.chunk(3, 1), is_causal=True)
            x = x + self._sent(torch.einsum("bhnc,hcd->bnhd", weighted, out.weight.unflatten(0, (heads, -1))))
            x = x + out.bias
            x = x + self._sent(block.mlp(block.ln_2(self._copied(x, 1))))
        return body.ln_f(self._copied(x, 1)[:, -1, 0])

    def _llama(self, model: Any, ids: Tensor) -> Tensor:
        body, config = model.model, model.config
        counts = [config.num_attention_heads, *[config.num_key_value_heads] * 2]
        x = self._sent(body.embed_tokens(ids)[:, :, None].requires_grad_())
        rotation = body.rotary_emb(x, torch.arange(ids.shape[1])[None])
        for block in body.layers:
            attention, normed = block.self_attn, block.input_layernorm(self._copied(x, sum(counts))).split(counts, 2)
            query, key, value = (
                torch.einsum("bnhd,hcd->bhnc", own, projection.weight.unflatten(0, (own.shape[2], -1)))
                for own, projection in zip(normed, (attention.q_proj, attention.k_proj, attention.v_proj), strict=True)
            )
            query, key = apply_rotary_pos_emb(query, key, *rotation)
            weighted = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
            out = attention.o_proj.weight.unflatten(1, (counts[0], -1))
            x = x + self._sent(torch.einsum("bhnc,dhc->bnhd", weighted, out))
            x = x + self._sent(block.mlp(block.post_attention_layernorm(self._copied(x, 1))))
        return body.norm(self._copied(x, 1)[:, -1, 0])


def literal_edges(model: Any, clean: np.ndarray, corrupt: np.ndarray, right: np.ndarray, wrong: np.ndarray) -> Tensor:
    """All scores, receiver by receiver. The model's weights must be frozen."""
    with torch.no_grad():
        changes = torch.cat(Pass(model, torch.tensor(clean)).outputs, 2)
    run, unembedding = Pass(model, torch.tensor(corrupt)), model.lm_head.weight
    metric = (run.last * (unembedding[right] - unembedding[wrong])).sum(-1).mean()
    gradients = torch.autograd.grad(metric, [copies for copies, _ in run.copies])
    with torch.no_grad():
        changes -= torch.cat(run.outputs, 2)
        pairs = zip(gradients, run.copies, strict=True)
        return torch.cat([torch.einsum("bnrd,bnsd->rs", g, changes[:, :, :count]).flatten() for g, (_, count) in pairs])
