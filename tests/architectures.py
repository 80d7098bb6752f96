"""Hold what the workbench finds in a tiny model of each type against plain torch and transformers.

`python -m tests.architectures` does so for every causal-LM type, and writes the table in docs/architectures.md.
"""

import sys
import warnings
from pathlib import Path

import torch
import transformers
from torch import nn
from torch.overrides import TorchFunctionMode

import workbench as wb
from tests.by_hand import close
from tests.tiny import ALL_TYPES, random_ids, tiny_model

IDS = random_ids(3, 10)
STREAM = ("pre_block", "post_mlp")
GROUPS = {
    "stream": STREAM,
    "residuals": ("attn_residual", "post_attn", "mlp_residual"),
    "inputs": ("pre_attn", "pre_mlp"),
    "q, k, v": ("query_states", "key_states", "value_states", "attn_weighted_values"),
    "scores": ("pre_mask_attn_weights", "post_mask_attn_weights", "attn_probs"),
    "neurons": ("post_fc1", "post_act"),
    "router": ("router_logits",),
    "head output": ("head_output",),
}
MATRICES = {"attention matrices": ("query", "key", "value", "output"), "MLP matrices": ("mlp_in", "mlp_out")}


def run(model, *hooks, ids=IDS, **options):
    """The output, and every variable after these hooks."""
    found = {}

    def keep(x, ctx):
        found[ctx.variable, ctx.layer] = x

    readers = [wb.Hook(variable, keep) for variable in wb.describe(model).variables]
    with wb.PrecomputeContext(hooks=[*hooks, *readers]).attach(model):
        return model(ids, **{"use_cache": False} | options), found


def of(found, variable):
    return {layer: x for (name, layer), x in found.items() if name == variable}


def module_traffic(model):
    """What each module takes first and returns first, by torch's own hooks."""
    taken, returned, handles = {}, {}, []

    def first(values):
        values = values if isinstance(values, tuple | list) else [values]
        return next((x.clone() for x in values if isinstance(x, torch.Tensor)), None)

    for module in model.modules():
        before = lambda module, args, kwargs: taken.__setitem__(module, first([*args, *kwargs.values()]))  # noqa: E731
        handles.append(module.register_forward_pre_hook(before, with_kwargs=True))
        handles.append(module.register_forward_hook(lambda module, _, out: returned.__setitem__(module, first(out))))
    model(IDS, use_cache=False)
    for handle in handles:
        handle.remove()
    return taken, returned


def is_among(x, candidates):
    return any(
        y is not None and y.numel() == x.numel() and torch.allclose(y.flatten(), x.flatten(), atol=1e-4)
        for y in candidates
    )


def compare_modules(model, found):
    taken, returned = module_traffic(model)
    lists = [m for m in model.modules() if isinstance(m, nn.ModuleList) and any(block in taken for block in m)]
    blocks = max(lists, key=lambda blocks: sum(weight.numel() for weight in blocks.parameters()), default=[])
    for (variable, layer), x in found.items():
        inside = [] if layer is None else list(blocks[layer].modules())
        weighted = [taken.get(m) for m in inside if any(w.ndim > 1 for w in m.parameters(recurse=False))]
        if variable in STREAM:
            close(x, (taken if variable == "pre_block" else returned)[blocks[layer]].view_as(x))
        elif variable in ("pre_attn", "pre_mlp"):
            assert is_among(x, map(taken.get, inside)), variable
        elif variable == "post_act":
            assert is_among(x, weighted), variable
        elif variable == "post_tok_embeddings":
            close(x, returned[model.get_input_embeddings()].view_as(x))
        elif variable == "post_final_layer_norm" and model.get_output_embeddings() in taken:
            close(x, taken[model.get_output_embeddings()])


def compare_sums(model, found):
    for layer, entering in of(found, "pre_block").items() if wb.describe(model).plain_stream else ():
        middle = entering + found.get(("attn_residual", layer), 0)
        close(found.get(("post_attn", layer), middle), middle)
        close(found["post_mlp", layer], middle + found.get(("mlp_residual", layer), 0))


class Softmaxes(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.results = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.results += [result] * (getattr(func, "__name__", "") == "softmax")
        return result


def eager_patterns(model_type):
    """What the model's own attention code reports and, since not every model reports all layers, what it computes."""
    with Softmaxes() as softmaxes:
        output = tiny_model(model_type, attn_implementation="eager")(IDS, output_attentions=True, use_cache=False)
    found = (x for x in (*(output.get("attentions") or ()), *softmaxes.results) if x is not None and x.ndim > 2)
    return [x[..., :10] / x[..., :10].sum(-1, keepdim=True) for x in found if x.shape[-2:] in ((10, 10), (10, 11))]


def compare_attention(model_type, found):
    patterns = of(found, "attn_probs")
    if not patterns:
        return
    reported = eager_patterns(model_type)
    for layer, probs in patterns.items():
        shares = probs / probs.sum(-1, keepdim=True)  # without what a sink takes
        assert is_among(shares, reported), f"the pattern of layer {layer}"
        scores = found["post_mask_attn_weights", layer]
        close(scores.softmax(-1), shares)
        if {("key_states", layer), ("value_states", layer)} <= found.keys():
            key, value = (found[name, layer] for name in ("key_states", "value_states"))
            key, value = (x.repeat_interleave(probs.shape[1] // x.shape[1], 1) for x in (key, value))
            close(probs @ value, found["attn_weighted_values", layer])
            # Scales, soft caps and position biases differ, but scores must rise with the product.
            products = (found["query_states", layer] @ key.mT)[probs > 0]
            assert torch.corrcoef(torch.stack([products, scores[probs > 0]]))[0, 1] > 0.3, f"the keys of layer {layer}"


def compare_meanings(model, found):
    """With its input held, a branch must add the same whatever the tokens."""
    others = random_ids(3, 10, seed=5)
    for source, result in (("pre_attn", "attn_residual"), ("pre_mlp", "mlp_residual"), ("post_act", "mlp_residual")):
        layers = of(found, source).keys() & of(found, result).keys()
        if layers:
            held = wb.Hook(source, lambda x, ctx, source=source: found[source, ctx.layer])
            again = run(model, held, ids=others)[1]
            for layer in layers:
                close(again[result, layer], found[result, layer])


def matrices_of(model):
    try:
        return wb.matrices(model).compute()
    except ValueError as error:
        if "No matrix was found" in str(error):
            return {}
        raise


def compare_matrices(model, found):
    """Norms, gates and scales may follow a matrix, but at the first position its result must rise with the variable."""
    matrices = matrices_of(model)
    ends = {name: ("pre_attn", f"{name}_states", "bd,hdc->bhc") for name in ("query", "key", "value")}
    ends["output"] = "attn_weighted_values", "attn_residual", "bhc,hcd->bd"
    ends["mlp_out"] = "post_act", "mlp_residual", "bf,fd->bd"
    for layer in of(found, "pre_block"):
        own = {name: torch.tensor(x.sel(layer=layer).values) for name, x in matrices.items() if "layer" in x.dims}
        own = {name: x.nan_to_num(0) for name, x in own.items() if not x.isnan().all()}
        first = "mlp_gate" if "mlp_gate" in own else "mlp_in"
        for name, (source, result, product) in (ends | {first: ("pre_mlp", "post_fc1", "bd,df->bf")}).items():
            if name in own and (result, layer) in found:
                x, y = (found[each, layer].select(-2, 0) for each in (source, result))
                made = torch.einsum(
                    product,
                    x,
                    own[name][tuple(map(slice, x.shape[1:]))] if x.ndim == 3 else own[name][..., : x.shape[1], :],
                )
                pair = torch.stack([(z - z.mean(0)).flatten() for z in (made[tuple(map(slice, y.shape))], y)])
                assert torch.corrcoef(pair)[0, 1] > 0.7, f"the {name} matrix of layer {layer}"
    for layer, shares in of(found, "head_output").items():
        bias = found["attn_residual", layer] - shares.sum(1)
        close(bias, bias[0, 0].expand_as(bias))


def compare_edits(model, plain):
    for variable in set(wb.describe(model).variables) - {"unreduced_loss"}:
        with wb.PrecomputeContext(hooks=wb.Hook(variable, lambda x, _: x + torch.rand_like(x))).attach(model):
            moved = (model(IDS, use_cache=False).logits - plain).flatten(1).abs().amax(1)
        assert (moved > 1e-5).all(), f"an edit of {variable} is lost"


def compare_engine(model):
    rows = [IDS[0, :4], IDS[0], torch.cat([IDS[0, :6], IDS[1], IDS[2]]), IDS[2, :2]]
    expected = torch.cat([model(row[None], use_cache=False).logits[0] for row in rows])
    close(wb.capture(model, rows, "logits", batch_tokens=12)["logits"], expected, 1e-3)


def compare_generation(model):
    """A batch of ragged prompts must give what each gives alone."""
    rows, options = [IDS[0, :1], IDS[0], IDS[1, :4]], {"max_new_tokens": 4, "eos_token_id": None, "pad_token_id": 0}
    alone = [model.generate(input_ids=row[None], **options)[0, len(row) :].tolist() for row in rows]
    assert wb.generate(model, rows, **options).token_ids == alone


@torch.no_grad()
def compare(model_type, model):
    """Raises if any variable that the model offers is a wrong tensor."""
    plain = model(IDS, use_cache=False).logits
    output, found = run(model)
    close(output.logits, plain)
    close(found["logits", None], plain)
    if ("unreduced_loss", None) in found:
        close(
            found["unreduced_loss", None], nn.functional.cross_entropy(plain[:, :-1].mT, IDS[:, 1:], reduction="none")
        )
    compare_modules(model, found)
    compare_sums(model, found)
    compare_attention(model_type, found)
    compare_meanings(model, found)
    compare_matrices(model, found)
    compare_edits(model, plain)
    compare_engine(model)


def table_row(model_type, model):
    described = wb.describe(model)
    offered = {*described.variables, *matrices_of(model)}
    marks = [
        {0: "", len(names): "yes"}.get(sum(name in offered for name in names), "some")
        for names in (GROUPS | MATRICES).values()
    ]
    shortcuts = ["yes" if described.shortcuts.get(name, "no") is None else "" for name in ("packing", "late_start")]
    return [model_type, *marks, *shortcuts]


def main(types):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    rows, unbuilt, wrong = [], [], []
    for model_type in types or ALL_TYPES:
        try:
            model = tiny_model(model_type)
            model(IDS, use_cache=False)
        except Exception:
            unbuilt.append(model_type)
            continue
        try:
            compare(model_type, model)
        except Exception as error:
            wrong.append(model_type)
            print(f"{model_type}: {error!r}", file=sys.stderr)
        rows.append(table_row(model_type, model))
    header = ["type", *GROUPS, *MATRICES, "packing", "late start"]
    totals = [f"**{len(rows)} types**", *(f"**{sum(row[i] == 'yes' for row in rows)}**" for i in range(1, len(header)))]
    table = "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), totals, *rows))
    text = f"With transformers {transformers.__version__}:\n\n{table}\n\nNo tiny config yet: {', '.join(unbuilt)}.\n"
    if wrong:
        sys.exit(f"{text}\nWrong: {', '.join(wrong)}")
    if types:
        print(text)
    else:
        page = Path(__file__).parents[1] / "docs" / "architectures.md"
        page.write_text(f"{page.read_text().partition('With transformers ')[0]}{text}")


if __name__ == "__main__":
    main(sys.argv[1:])
