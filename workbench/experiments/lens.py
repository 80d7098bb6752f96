"""The logit lens: what the model would predict if it stopped after each layer."""

from typing import Any, Literal

import numpy as np
import torch
import xarray as xr
from torch import Tensor, nn

from ..anatomy import anatomy_of
from ..anatomy.internals import torch_hooks_muted
from ..anatomy.running import evaluating
from ..engine.forward import unembed
from ..engine.shortcuts import Shortcuts
from ..hooks.scope import Hooks
from ..inputs.answers import Answers, answer_ids, for_samples
from ..inputs.token_text import TokenTexts
from ..progress import Progress, reporting
from ..results.origin import approximation
from ..room import require_memory
from ..variables.names import Point, V, variable_name
from ..variables.selection import Indices
from .capture.call import capture

_STREAMS = (V.PRE_BLOCK, V.POST_ATTN, V.POST_MLP)
_LOGITS_AT_ONCE = 1 << 23
_BYTES_A_RANK = 8 + 4 + 4 + 8  # an id, a logit, a probability and a text


def logit_lens(
    model: nn.Module,
    inputs: Any,
    target: Answers | None = None,
    *,
    top_k: int = 5,
    variable: str = V.POST_MLP,
    layers: Indices = None,
    tokens: Literal["all", "last"] | Indices = "all",
    hooks: Hooks = None,
    progress: Progress = True,
) -> xr.Dataset:
    """Pass each layer's stream through the model's own final norm and unembedding.

        lens = logit_lens(model, "The Eiffel Tower is in", target=" Paris")

    `top_id`, `top_text`, `top_logit` and `top_prob` are (layer, token, rank). With a `target`, one token for all
    samples or one for each, `target_rank` (0 is the top), `target_logit` and `target_prob` are (layer, token).
    `inputs` may also be a capture that holds `variable`, such as a generation's activations.
    """
    variable, anatomy = variable_name(variable), anatomy_of(model)
    if variable not in _STREAMS or (isinstance(tokens, str) and tokens == "mean"):
        raise ValueError(f"The lens reads single tokens of the residual stream: {', '.join(_STREAMS)}.")
    shortcuts = Shortcuts(model, anatomy)
    if fault := shortcuts.fault("lens"):
        raise ValueError(
            f"The lens does not work on this model: unembedding a stream on its own was tried, and {fault}."
        )
    vocabulary = anatomy.widths[Point(V.LOGITS)][0]
    if not 1 <= top_k <= vocabulary:
        raise ValueError(f"top_k must be from 1 to the vocabulary's {vocabulary}, not {top_k}.")
    if target is not None:
        target = answer_ids(model, target, None).tolist()  # a bad one is met before any work
    if not isinstance(inputs, xr.Dataset):
        streams = capture(model, inputs, variable, layers, tokens=tokens, hooks=hooks, progress=progress)
    elif variable in inputs and layers is None and hooks is None and isinstance(tokens, str) and tokens == "all":
        streams = inputs[[variable]].transpose("layer", "token", "hidden")
    else:
        raise ValueError(f"A capture must hold {variable}, and takes no layers=, tokens= or hooks=. Select from it.")
    array, samples = streams[variable], torch.tensor(streams["sample"].values)
    cells = array.sizes["layer"] * array.sizes["token"]
    require_memory(
        cells * top_k * _BYTES_A_RANK, f"The lens, at top_k={top_k},", "Lower top_k, or choose fewer layers or tokens."
    )
    rows, targets = torch.from_numpy(array.values).flatten(0, 1), None
    if target is not None:
        targets = for_samples(answer_ids(model, target, int(samples.max()) + 1), samples).repeat(array.sizes["layer"])

    size, found = max(1, _LOGITS_AT_ONCE // vocabulary), dict[str, Tensor]()
    skips, faster = shortcuts.allows("late_start"), shortcuts.allows("faster_kernels")
    with (
        torch.no_grad(),
        evaluating(model),
        torch_hooks_muted(model),
        reporting(progress, "lens", len(rows)) as advance,
    ):
        for start in range(0, len(rows), size):
            part = slice(start, start + size)
            logits = unembed(model, anatomy, rows[part], skips, faster).float()
            for name, x in _summary(logits, top_k, None if targets is None else targets[part]).items():
                # Filled in place: small parts that are kept would stop the allocator from reusing the logits' memory.
                if name not in found:
                    found[name] = x.new_empty(len(rows), *x.shape[1:])
                found[name][part] = x
            advance(len(logits))
    values = {name: x.unflatten(0, array.shape[:2]).numpy() for name, x in found.items()}
    values["top_text"] = TokenTexts(getattr(model, "tokenizer", None))(values["top_id"])
    data = {name: (("layer", "token", "rank")[: x.ndim], x) for name, x in sorted(values.items(), reverse=True)}
    lens = streams.drop_vars(variable).assign(data).assign_coords(rank=np.arange(top_k))
    return lens.assign_attrs(approximation(model))


def _summary(logits: Tensor, top_k: int, targets: Tensor | None) -> dict[str, Tensor]:
    top, total = logits.topk(top_k), logits.logsumexp(-1, keepdim=True)
    found = {"top_id": top.indices, "top_logit": top.values, "top_prob": (top.values - total).exp()}
    if targets is not None:
        own = logits.gather(-1, targets[:, None].to(logits.device))
        found |= {
            "target_logit": own[:, 0],
            "target_prob": (own - total).exp()[:, 0],
            "target_rank": logits.gt_(own).sum(-1).long(),  # in place, as floats: bools sum ten times slower
        }
    return {name: x.cpu() for name, x in found.items()}
