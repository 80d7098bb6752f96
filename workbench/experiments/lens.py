"""The logit lens: what the model would predict if it stopped after each layer."""

from __future__ import annotations  # `inspect.signature` would evaluate the names that are not imported

from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
import xarray as xr
from torch import Tensor, nn

from ..anatomy import anatomy_of
from ..anatomy.internals import torch_hooks_muted
from ..engine.forward import unembed
from ..engine.shortcuts import Shortcuts
from ..engine.sizes import fitting_tokens, free_for_batches
from ..execution.session import Session, Work
from ..hooks.scope import Hooks
from ..hooks.state import isolated
from ..inputs.answers import Answers, answer_ids, for_samples
from ..inputs.token_text import TokenTexts
from ..progress import Advance, Progress
from ..room import require_memory
from ..variables.names import V, as_variable
from ..variables.selection import Indices, TokenChoice
from ..variables.variable import Point
from .capture.call import capture

_STREAMS = (V.PRE_BLOCK, V.POST_ATTN, V.POST_MLP)
_LOGITS_AT_ONCE = 1 << 23  # on a CPU
_COPIES_OF_LOGITS = 4  # as the model gives them, widened, and two steps of their summary
_MISSING = {True: float("nan"), False: -1}  # for floats, and for ids and ranks
_BYTES_A_RANK = 8 + 4 + 4 + 8  # an id, a logit, a probability and a text


if TYPE_CHECKING:
    from distributed import Client


def logit_lens(
    model: nn.Module,
    inputs: Any,
    target: Answers | None = None,
    *,
    top_k: int = 5,
    variable: str = V.POST_MLP,
    layers: Indices = None,
    tokens: Literal["all", "last"] | TokenChoice = "all",
    hooks: Hooks = None,
    client: Client | None = None,
    batch_tokens: int | None = None,
    progress: Progress = True,
) -> xr.Dataset:
    """Pass each layer's stream through the model's own final norm and unembedding.

    Parameters
    ----------
    model : torch.nn.Module
        A model from `load`, or any other.
    inputs : str, list, table, iterable or Dataset
        What `capture` takes, or a capture that holds `variable`, such as a generation's activations.
    target : str, int or list of them, optional
        A token to follow through the layers: one for all samples, or one for each.
    top_k : int
        How many of the likeliest tokens are kept.
    variable : "post_mlp", "pre_block" or "post_attn"
        Where the stream is read.
    layers, tokens : optional
        As in `capture`.
    hooks : Hook, list of Hook or PrecomputeContext, optional
        They hold for this call.
    client : distributed.Client, optional
        Its workers do the work (docs/clusters.md).
    batch_tokens : int, optional
        The tokens in one forward pass, in place of the engine's own choice.
    progress : bool or callable
        Whether a bar appears after a second, or a function to call with the fraction that is done.

    Returns
    -------
    Dataset
        `top_id`, `top_text`, `top_logit` and `top_prob` are (layer, token, rank). With a target, `target_rank` (0 is
        the top), `target_logit` and `target_prob` are (layer, token).

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> lens = wb.logit_lens(model, "One, two, three,", tokens="last")
    >>> lens.top_text.sel(layer=11, rank=0).item()
    ' four'
    """
    variable, anatomy = as_variable(variable), anatomy_of(model)
    if variable not in _STREAMS or (isinstance(tokens, str) and tokens == "mean"):
        raise ValueError(f"The lens reads single tokens of the residual stream: {', '.join(_STREAMS)}.")
    if fault := Shortcuts(model, anatomy).fault("lens"):
        raise ValueError(
            f"The lens does not work on this model: unembedding a stream on its own was tried, and {fault}."
        )
    vocabulary = anatomy.widths[Point(V.LOGITS)][0]
    if not 1 <= top_k <= vocabulary:
        raise ValueError(f"top_k must be from 1 to the vocabulary's {vocabulary}, not {top_k}.")
    if target is not None:
        target = answer_ids(model, target, None).tolist()  # a bad one is met before any work
    if not isinstance(inputs, xr.Dataset):
        options: dict[str, Any] = {"client": client, "batch_tokens": batch_tokens, "progress": progress}
        streams = capture(model, inputs, variable, layers, tokens=tokens, hooks=hooks, **options)
    elif variable in inputs and layers is None and hooks is None and isinstance(tokens, str) and tokens == "all":
        streams = inputs[[variable]].transpose("layer", "token", "hidden")
    else:
        raise ValueError(f"A capture must hold {variable}, and takes no layers=, tokens= or hooks=. Select from it.")
    array, samples = streams[variable], torch.tensor(streams["sample"].values, device="cpu")
    cells = array.sizes["layer"] * array.sizes["token"]
    require_memory(
        cells * top_k * _BYTES_A_RANK, f"The lens, at top_k={top_k},", "Lower top_k, or choose fewer layers or tokens."
    )
    rows, targets = torch.from_numpy(array.values).flatten(0, 1), None
    if target is not None:
        targets = for_samples(answer_ids(model, target, int(samples.max()) + 1), samples).repeat(array.sizes["layer"])

    def begin(session: Session) -> Work[tuple[Tensor, Tensor | None], dict[str, Tensor]]:
        skips, faster = map(session.engine.shortcuts.allows, ("late_start", "faster_kernels"))

        def summarise(block: tuple[Tensor, Tensor | None], advance: Advance) -> dict[str, Tensor]:
            with torch_hooks_muted(model):
                logits = unembed(model, session.engine.anatomy, block[0], skips, faster).float()
            advance(len(logits))
            return _summary(logits, top_k, block[1])

        return summarise

    size, found = batch_tokens or _block_size(model, vocabulary), dict[str, Tensor]()
    parts = [slice(start, start + size) for start in range(0, len(rows), size)]
    # A view would take all rows along to a worker.
    blocks = ((rows[part].clone(), None if targets is None else targets[part].clone()) for part in parts)
    with (
        isolated(),
        Session(model, None, client, batch_tokens, progress) as session,
        session.map("lens", begin, blocks, lambda block: len(block[0]), len(rows)) as summaries,
    ):
        for part, summary in zip(parts, summaries, strict=True):
            for name, x in summary.items():
                # Filled in place: small parts that are kept would stop the allocator from reusing the logits' memory.
                if name not in found:
                    found[name] = x.new_empty(len(rows), *x.shape[1:])
                found[name][part] = x
    values = {name: x.unflatten(0, array.shape[:2]).numpy() for name, x in found.items()}
    values["top_text"] = TokenTexts(getattr(model, "tokenizer", None)).padded(values["top_id"])
    data = {name: (("layer", "token", "rank")[: x.ndim], x) for name, x in sorted(values.items(), reverse=True)}
    lens = streams.drop_vars(variable).assign(data).assign_coords(rank=np.arange(top_k))
    return session.marked(lens)


def _block_size(model: nn.Module, vocabulary: int) -> int:
    """How many rows of the stream are unembedded at once."""
    if (free := free_for_batches(model)) is None:
        return max(1, _LOGITS_AT_ONCE // vocabulary)
    return fitting_tokens(anatomy_of(model), free, _COPIES_OF_LOGITS * vocabulary)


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
    is_nan = total.isnan()[:, 0]  # a masked row of a capture has no likeliest token
    return {
        name: x.masked_fill(is_nan.view(-1, *[1] * (x.ndim - 1)), _MISSING[x.is_floating_point()]).cpu()
        for name, x in found.items()
    }
