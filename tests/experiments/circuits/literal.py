"""Edges in plain torch, a sample at a time: each receiver sums its own copy of the stream from the senders' outputs."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from transformers import Conv1D


@dataclass(frozen=True)
class Family:
    """The paths of modules. Those but the first two are within a block."""

    blocks: str = "model.layers"
    final_norm: str = "model.norm"
    attention_norm: str = "input_layernorm"
    qkv: tuple = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    output: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    mlp: str = "mlp"
    mlp_end: str = "mlp"
    after_attention: str | None = None
    is_parallel: bool = False
    is_interleaved: bool = False  # a fused projection gives each head's query, key and value in turn


AFTER = {"mlp_end": "post_feedforward_layernorm", "after_attention": "post_attention_layernorm"}
FAMILIES = {
    "gpt2": Family("transformer.h", "transformer.ln_f", "ln_1", ("attn.c_attn",), "attn.c_proj", "ln_2"),
    "llama": Family(),
    "granite": Family(),
    "mixtral": Family(),
    "gemma2": Family(mlp_norm="pre_feedforward_layernorm", **AFTER),
    "olmo2": Family(attention_norm=None, mlp_norm=None, **AFTER),
    "cohere": Family(mlp_norm="input_layernorm", is_parallel=True),
    "gpt_neox": Family(
        "gpt_neox.layers",
        "gpt_neox.final_layer_norm",
        qkv=("attention.query_key_value",),
        output="attention.dense",
        is_parallel=True,
        is_interleaved=True,
    ),
    "opt": Family(
        "model.decoder.layers",
        "model.decoder.final_layer_norm",
        "self_attn_layer_norm",
        output="self_attn.out_proj",
        mlp_norm="final_layer_norm",
        mlp="fc1",
        mlp_end="fc2",
    ),
}


class Run:
    """One pass. `carry(sender, receiver, output)` says what an edge carries, and `embedding` replaces the model's."""

    def __init__(self, model, ids, carry=lambda sender, receiver, output: output, embedding=None):
        self.family, self.config, self.carry = FAMILIES[model.config.model_type], model.config, carry
        self.scale = getattr(model.config, "residual_multiplier", 1)
        self.outputs, self.inputs, self.senders, self.biases = {}, {}, {}, [0]
        blocks = model.get_submodule(self.family.blocks)

        def embed(_, args):
            self.outputs["embed"] = (args[0] if embedding is None else embedding).detach().requires_grad_()

        with ExitStack() as stack, torch.enable_grad():
            stack.enter_context(blocks[0].register_forward_pre_hook(embed))
            for layer, block in enumerate(blocks):
                for handle in self.hook(layer, block):
                    stack.enter_context(handle)
            final_norm = model.get_submodule(self.family.final_norm)
            stack.enter_context(final_norm.register_forward_pre_hook(lambda *_: self.stream("logits")))
            self.logits = model(ids[None], use_cache=False).logits[0]

    def stream(self, receiver, unseen=None):
        self.senders[receiver] = [name for name in self.outputs if not name.startswith(f"head {unseen}.")]
        biases = self.biases if unseen is None else self.biases[:-1]
        carried = (self.carry(name, receiver, self.outputs[name]) for name in self.senders[receiver])
        self.inputs[receiver] = (sum(carried) + sum(biases)).clone()
        return self.inputs[receiver]

    def hook(self, layer, block):
        family, part, heads = self.family, block.get_submodule, self.config.num_attention_heads
        groups = getattr(self.config, "num_key_value_heads", heads)
        by_kind = [[f"head {layer}.{h} {kind}" for h in range(heads if kind == "q" else groups)] for kind in "qkv"]
        in_order = zip(*by_kind, strict=True) if family.is_interleaved else by_kind
        by_projection = by_kind if len(family.qkv) == 3 else [[name for names in in_order for name in names]]

        def normed(norm, x):
            return x if norm is None else part(norm).forward(x)

        def project(receivers, module, *_):
            whole = [module.forward(normed(family.attention_norm, self.stream(name))) for name in receivers]
            return torch.cat([x.chunk(len(receivers), -1)[i] for i, x in enumerate(whole)], -1)

        def write(module, args, output):
            matrix = module.weight if isinstance(module, Conv1D) else module.weight.T
            shares = [z @ w for z, w in zip(args[0].chunk(heads, -1), matrix.chunk(heads), strict=True)]
            if family.after_attention:
                gain = part(family.after_attention).weight + (self.config.model_type == "gemma2")
                size = (output.square().mean(-1, keepdim=True) + self.config.rms_norm_eps).sqrt()
                shares = [share * gain / size for share in shares]
            self.outputs |= {f"head {layer}.{h}": share * self.scale for h, share in enumerate(shares)}
            self.biases.append(0 if module.bias is None else module.bias * self.scale)

        def enter_mlp(_, args):
            stream = self.stream(f"mlp {layer}", layer if family.is_parallel else None)
            return normed(family.mlp_norm, stream).view_as(args[0])

        def leave_mlp(_, args, output):
            self.outputs[f"mlp {layer}"] = output.view_as(self.outputs["embed"]) * self.scale

        for path, receivers in zip(family.qkv, by_projection, strict=True):
            yield part(path).register_forward_hook(partial(project, receivers))
        yield part(family.output).register_forward_hook(write)
        yield part(family.mlp).register_forward_pre_hook(enter_mlp)
        yield part(family.mlp_end).register_forward_hook(leave_mlp)


def attribution(model, clean, corrupt, metric, steps=None):
    """By (sender, receiver), the score at each position."""
    of_clean, of_corrupt = Run(model, clean).outputs, Run(model, corrupt).outputs
    fractions, scores = [0] if steps is None else [(i + 0.5) / steps for i in range(steps)], {}
    for fraction in fractions:
        run = Run(model, corrupt, embedding=of_corrupt["embed"].lerp(of_clean["embed"], fraction))
        gradients = torch.autograd.grad(metric(run.logits), list(run.inputs.values()))
        for receiver, gradient in zip(run.inputs, gradients, strict=True):
            for sender in run.senders[receiver]:
                score = ((of_clean[sender] - of_corrupt[sender]) * gradient).sum(-1)[0].detach() / len(fractions)
                scores[sender, receiver] = scores.get((sender, receiver), 0) + score
    return scores


def circuit(model, clean, rest, edges, metric):
    """`rest` has each sender's output for the edges that are not among `edges`."""
    return metric(Run(model, clean, lambda s, r, output: output if (s, r) in edges else rest[s]).logits).item()


def one_edge(model, clean, corrupt, edge, metric):
    of_clean = Run(model, clean).outputs
    patched = Run(model, corrupt, lambda s, r, output: of_clean[s] if (s, r) == edge else output)
    return (metric(patched.logits) - metric(Run(model, corrupt).logits)).item()
