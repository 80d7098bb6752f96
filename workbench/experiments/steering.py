"""Find a steering vector in a capture, and try it at several strengths at once."""

import copy
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from torch import Tensor

from ..execution.fitting import require_fit
from ..hooks.context import HookContext
from ..hooks.derived import DerivedValue
from ..hooks.edits import Edit, steer
from ..hooks.hook import Hook, HookFunction, InternalHook
from ..hooks.scope import Hooks, active_scopes, as_context, wiring_of
from ..hooks.tokens import Tokens
from ..inputs.samples import Prompts, Sample
from ..inputs.token_text import TokenTexts
from ..prompts.labels import are_missing
from ..results.labels import label_coords, labelled_rows, mark_of
from ..variables.selection import Indices, TokenChoice
from ..variables.spans import Span
from .generate import generate

_ROWS_AT_ONCE = 4096


def difference_of_means(
    acts: Any, label: str, positive: Any = True, negative: Any = None, *, variable: str | None = None
) -> xr.DataArray:
    """Find a steering vector: the mean of the rows with one label, less that of the others.

    Every row counts equally, and one whose label is missing counts on neither side.

    Parameters
    ----------
    acts : Dataset, DataArray or path
        A capture with labels, or a store, which is read in bounded memory.
    label : str
        The name of the label.
    positive, negative : optional
        The label's values on the two sides. By default, the negative side is all other rows.
    variable : str, optional
        Which variable to take, if the capture holds several.

    Returns
    -------
    DataArray
        One token's worth of the variable for each layer, ready for `steer`.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> acts = wb.capture(model, ["I adore it", "I hate it"], "post_mlp", tokens="last", labels={"glad": [True, False]})
    >>> wb.difference_of_means(acts, "glad").dims
    ('layer', 'hidden')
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
    vector: Any = None,
    strengths: Sequence[float] = (),
    layers: Indices = None,
    *,
    positions: TokenChoice = None,
    features: Indices = None,
    hooks: Hooks = None,
    **options: Any,
) -> xr.Dataset:
    """Generate from each prompt at each strength of a steering vector or of some features, side by side.

    A prompt is sampled with the same random numbers at every strength, so its texts differ only through the vector.

    Parameters
    ----------
    model, prompts
        As in `generate`.
    variable, vector
        As in `steer`.
    strengths : list of float
        The strengths to try.
    layers, positions, features : optional
        As in `steer`.
    hooks : Hook, list of Hook or PrecomputeContext, optional
        Others, which hold at every strength.
    **options
        They go to `generate`: `max_new_tokens`, `client`, `batch_tokens`, `progress` and so on.

    Returns
    -------
    Dataset
        `text` is (prompt, strength). `token_id` and `token_text` add `step`, with -1 and "" past a text's end.

    Examples
    --------
    >>> import torch
    >>> model = wb.load("openai-community/gpt2")
    >>> wb.steering_sweep(model, "I think", "post_mlp", torch.randn(768), [0, 2], layers=6, max_new_tokens=2).text.shape
    (1, 2)
    """
    strengths = np.asarray(strengths, float).tolist()
    if np.ndim(strengths) != 1 or not strengths:
        raise ValueError(f"`strengths` is a list of numbers, not {strengths!r}.")
    repeats = options.get("num_return_sequences", getattr(options.get("generation_config"), "num_return_sequences", 1))
    if options.get("capture") or options.get("log_probs") or repeats not in (None, 1):
        raise ValueError(
            "A sweep gives just one text for each strength. Pass wb.generate a wb.steer with a list of strengths."
        )
    samples = list(Prompts(model, prompts, column=options.pop("column", "text")))
    labels = label_coords(samples, ("strength", "step", "text", "token_id", "token_text"), "prompt")
    pctx = copy.copy(as_context(hooks, model))  # with the user's own `context` and `logs`
    steering = partial(steer, variable, vector, layers, features=features)
    require_fit([*pctx.hooks, steering(positions=positions)], (sample.row for sample in samples))
    positions = positions.repeated(len(strengths)) if isinstance(positions, Span) else positions
    hook = steering(strengths * len(samples), positions)
    pctx.hooks = [*(_told_of_prompts(other, len(strengths)) for other in pctx.hooks), hook]
    if (allowed := options.get("prefix_allowed_tokens_fn")) is not None:
        options["prefix_allowed_tokens_fn"] = lambda row, ids: allowed(row // len(strengths), ids)
    rows = [replace(sample, labels={}, is_twin=bool(index)) for sample in samples for index in range(len(strengths))]
    _refuse_attached_by_sample(model, rows)
    options["num_return_sequences"] = 1  # whatever the model's own config says
    out = generate(model, rows, pctx, **options)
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
        {"approximate": out.approximate} if out.approximate else {},
    )


def _refuse_attached_by_sample(model: Any, rows: Sequence[Sample]) -> None:
    """An attached edit cannot be told of prompts, so it would take each strength for another sample."""
    numbered = [replace(sample.row, sample=number) for number, sample in enumerate(rows)]
    for _, hook in wiring_of(active_scopes(), model).hooks():
        if not (isinstance(hook, Edit) and rows[-1].is_twin):
            continue
        lists_texts = isinstance(span := hook.selection.positions.given, Span) and span.repeated(2) != span
        if lists_texts or len({key for _, key in hook.effects(numbered)}) > 1:
            raise ValueError(f"{hook} treats each sample differently, and is attached. Pass it in hooks= instead.")


def _told_of_prompts(hook: Hook, repeats: int) -> Hook:
    """To the user's hooks, all rows of one prompt are the same sample."""

    def call(x: Tensor, ctx: HookContext) -> Tensor | None:
        return hook(x, _of_prompts(ctx, repeats))

    if hook.is_users:
        return Hook(hook.variable, call, hook.layers, hook.backward, tokenwise=hook.tokenwise)
    return _OfPrompts(hook, call, repeats)


class _OfPrompts(InternalHook):
    """An edit that is told of prompts. What it has in common for their rows, they still share."""

    def __init__(self, edit: Hook, call: HookFunction, repeats: int) -> None:
        super().__init__(edit.variable, call, edit.layers, repr(edit))
        self._edit, self._repeats = edit, repeats

    def acts_on(self, value: DerivedValue, ctx: HookContext) -> bool:
        return self._edit.acts_on(value, _of_prompts(ctx, self._repeats))

    def effects(self, rows: Sequence[Any]) -> list[tuple[np.ndarray, Hashable]]:
        return self._edit.effects([replace(row, sample=row.sample // self._repeats) for row in rows])

    def is_replayable(self) -> bool:
        return self._edit.is_replayable()

    def may_lift_the_mask(self) -> bool:
        return self._edit.may_lift_the_mask()


def _of_prompts(ctx: HookContext, repeats: int) -> HookContext:
    rows = ctx.tokens
    known = rows.made_from and replace(rows.made_from, samples=rows.made_from.samples // repeats)
    prompts = replace(
        rows, samples=rows.samples // repeats, prompt_of=lambda n: _any_prompt(rows, n, repeats), made_from=known
    )
    return replace(ctx, tokens=prompts)


def _any_prompt(rows: Tokens, prompt: int, repeats: int) -> np.ndarray | None:
    """A batch may hold only some of a prompt's rows."""
    found = map(rows.prompt_of, range(prompt * repeats, (prompt + 1) * repeats))
    return next((ids for ids in found if ids is not None), None)
