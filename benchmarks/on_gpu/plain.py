"""The same work in plain torch on a Llama's own modules, tuned by hand to do no needless work."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache


def _rotations(model: Any, stream: Tensor) -> Any:
    return model.model.rotary_emb(stream, torch.arange(stream.shape[1], device=stream.device)[None])


@torch.inference_mode()
def capture(model: Any, rows: Sequence[Tensor], layer: int, batch_tokens: int, result: Tensor) -> Tensor:
    """Fills `result`, which may be pinned, with the stream after a layer. Rows go by length, padded on the right."""
    order, places = sorted(range(len(rows)), key=lambda i: -len(rows[i])), result.split(list(map(len, rows)))
    while order:
        count = max(1, batch_tokens // len(rows[order[0]]))
        batch, order = order[:count], order[count:]
        ids = nn.utils.rnn.pad_sequence([rows[i] for i in batch], batch_first=True)
        stream = model.model.embed_tokens(ids.to(model.device, non_blocking=True))
        rotations = _rotations(model, stream)
        for block in model.model.layers[: layer + 1]:
            stream = block(stream, position_embeddings=rotations)
        for i, values in zip(batch, stream.float(), strict=True):
            places[i].copy_(values[: len(rows[i])], non_blocking=True)
    torch.accelerator.synchronize()
    return result


@torch.inference_mode()
def patch_heads(model: Any, clean: Tensor, corrupt: Tensor, answers: list[int]) -> Tensor:
    """The difference of two logits, (layer, head), for one pair.

    It is one pass. Its first rows are the clean and the corrupt run, and at each layer a row joins for each head.
    """
    heads = model.config.num_attention_heads
    stream = model.model.embed_tokens(torch.stack([clean, corrupt]).to(model.device))
    rotations, own = _rotations(model, stream), torch.arange(heads, device=model.device)

    def patch(_: nn.Module, inputs: tuple[Tensor]) -> None:
        by_head = inputs[0].unflatten(-1, (heads, -1))
        by_head[-heads:][own, :, own] = by_head[0].transpose(0, 1).clone()

    for block in model.model.layers:
        with block.self_attn.o_proj.register_forward_pre_hook(patch):
            stream = block(torch.cat([stream, stream[1].expand(heads, -1, -1)]), position_embeddings=rotations)
    logits = (model.model.norm(stream[2:, -1]) @ model.lm_head.weight[answers].T).float()
    return (logits[:, 0] - logits[:, 1]).view(-1, heads).cpu()


@torch.inference_mode()
def decode(model: Any, prompts: Tensor, count: int) -> list[list[int]]:
    """Greedy tokens for prompts of one length. The host waits only at the end."""
    cache, ids, chosen = DynamicCache(config=model.config), prompts, []
    for _ in range(count):
        chosen.append(ids := model(ids, None, None, cache, logits_to_keep=1).logits.argmax(-1))
    return torch.cat(chosen, 1).tolist()


def products(modules: Sequence[nn.Module], batches: Sequence[int]) -> Any:
    """A call that does nothing but multiply batches of so many tokens by the modules' matrices."""
    weights = [part.weight.detach() for module in modules for part in module.modules() if isinstance(part, nn.Linear)]
    widths = {weight.shape[1] for weight in weights}
    inputs = {width: weights[0].new_empty(max(batches), width).normal_() for width in widths}
    return partial(_multiply, [(inputs[w.shape[1]][:tokens], w) for tokens in batches for w in weights])


def _multiply(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    for x, weight in pairs:
        nn.functional.linear(x, weight)
