"""Find a steering vector in a capture, and try it at several strengths at once."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr
from torch import Tensor

from ..hooks.context import HookContext
from ..hooks.edits import Positions, steer
from ..hooks.hook import Hook
from ..hooks.scope import Hooks, as_context
from ..hooks.tokens import Tokens
from ..inputs.samples import Prompts
from ..inputs.token_text import TokenTexts
from ..prompts.labels import are_missing
from ..results.labels import label_coords, labelled_rows, mark_of
from ..results.origin import approximation
from ..variables.selection import Indices
from .generate import generate

_ROWS_AT_ONCE = 4096


def difference_of_means(
    acts: Any, label: str, positive: Any = True, negative: Any = None, *, variable: str | None = None
) -> xr.DataArray:
    """The mean of the rows whose `label` is `positive`, less that of the `negative` ones (by default, all others).

        acts = capture(model, texts, "post_mlp", tokens="last", labels={"mood": moods})
        hook = steer("post_mlp", difference_of_means(acts, "mood", "happy").sel(layer=12), strength=2)

    `acts` is a capture or a store, which is read in bounded memory. Every row counts equally, and one whose label is
    missing counts on neither side.
    """
    array, rows, values = labelled_rows(acts, label, variable)
    means = []
    for wanted, chosen in (
        (positive, values == positive),
        (negative, (values != positive) & ~are_missing(values) if negative is None else values == negative),
    ):
        if not chosen.any():
            which = f"other than {positive!r}" if wanted is None else repr(wanted)
            raise ValueError(f"No row has {label} {which}. Its values are {list(dict.fromkeys(values.tolist()))[:10]}.")
        parts = np.array_split(np.flatnonzero(chosen), -(-chosen.sum() // _ROWS_AT_ONCE))
        means.append(
            sum(array.isel({rows: part}).sum(rows, dtype=float, skipna=False) for part in parts) / chosen.sum()
        )
    return (means[0] - means[1]).astype(np.float32).assign_attrs(mark_of(array))


def steering_sweep(
    model: Any,
    prompts: Any,
    variable: str,
    vector: Any,
    strengths: Sequence[float],
    layers: Indices = None,
    *,
    positions: Positions = None,
    hooks: Hooks = None,
    **options: Any,
) -> xr.Dataset:
    """Generate from each prompt at each strength, all in one batch. Other keywords go to `generate`.

    `text` is (prompt, strength). `token_id` and `token_text` are (prompt, strength, step), with -1 and "" past an end.
    """
    strengths = np.asarray(strengths, float).tolist()
    if np.ndim(strengths) != 1 or not strengths:
        raise ValueError(f"`strengths` is a list of numbers, not {strengths!r}.")
    if options.get("capture") or options.get("num_return_sequences", 1) != 1:
        raise ValueError(
            "A sweep gives one text for each strength. For more, pass wb.generate a wb.steer with a list of strengths."
        )
    samples = list(Prompts(model, prompts, column=options.pop("column", "text")))
    labels = label_coords(samples, ("strength", "step", "text", "token_id", "token_text"), "prompt")
    hook = steer(variable, vector, layers, strengths * len(samples), positions)
    pctx = copy.copy(as_context(hooks, model))  # with the user's own `context` and `logs`
    pctx.hooks = [*(_told_of_prompts(other, len(strengths)) for other in pctx.hooks), hook]
    out = generate(model, [replace(sample, labels={}) for sample in samples for _ in strengths], pctx, **options)
    steps, shape = max(map(len, out.token_ids)), (len(samples), len(strengths))
    ids = np.array([new + [-1] * (steps - len(new)) for new in out.token_ids])
    texts = TokenTexts(getattr(model, "tokenizer", None)).padded(ids)
    dims = ("prompt", "strength", "step")
    return xr.Dataset(
        {
            "text": (dims[:2], np.array(out.texts, object).reshape(shape)),
            "token_id": (dims, ids.reshape(*shape, steps)),
            "token_text": (dims, texts.reshape(*shape, steps)),
        },
        {"prompt": np.arange(len(samples)), "strength": strengths, "step": np.arange(steps)} | labels,
        approximation(model),
    )


def _told_of_prompts(hook: Hook, repeats: int) -> Hook:
    """To the user's hooks, all rows of one prompt are the same sample."""

    def call(x: Tensor, ctx: HookContext) -> Tensor | None:
        rows = ctx.tokens
        prompts = replace(rows, samples=rows.samples // repeats, prompt_of=lambda n: _any_prompt(rows, n, repeats))
        return hook.fn(x, replace(ctx, tokens=prompts))

    told = copy.copy(hook)
    told.fn = call
    return told


def _any_prompt(rows: Tokens, prompt: int, repeats: int) -> np.ndarray | None:
    """A batch may hold only some of a prompt's rows."""
    found = map(rows.prompt_of, range(prompt * repeats, (prompt + 1) * repeats))
    return next((ids for ids in found if ids is not None), None)
