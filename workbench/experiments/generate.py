"""Generate text with hooks and capture, on transformers' own `generate`."""

import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor
from transformers import StoppingCriteria, StoppingCriteriaList

from .. import store
from ..anatomy import anatomy_of
from ..anatomy.models import input_device
from ..anatomy.parallel import from_all, is_split
from ..anatomy.randomness import seeded
from ..anatomy.running import evaluating
from ..decoding.batches import batches
from ..decoding.drafting import Drafter
from ..decoding.recording import Recorder
from ..decoding.settings import Settings
from ..decoding.speculation import Drafted
from ..engine.kernels import faster_products
from ..engine.padding import history_of, padded_inputs
from ..engine.shortcuts import Shortcuts
from ..hooks.scope import Hooks, active_wiring, for_this_call
from ..hooks.state import changed_state
from ..inputs.samples import Prompts, Sample
from ..results.layout import Layout
from ..results.origin import approximation, as_attrs, origin
from ..variables.selection import Indices


@dataclass(frozen=True)
class Timing:
    """In seconds. `tokens` counts the new tokens of every sequence. `drafted` is None unless it speculated."""

    first_token: float
    total: float
    tokens: int
    drafted: Drafted | None = None

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.total


@dataclass(frozen=True)
class Generation:
    """`texts` and `token_ids` hold the new tokens: an entry for each prompt, or for each of its returned sequences."""

    texts: list[str]
    token_ids: list[list[int]]
    activations: xr.Dataset | None
    timing: Timing
    prompts: list[str]
    approximate: str | None = None  # how the model was approximated, if it was not run exactly

    def to_xarray(self) -> xr.Dataset:
        """The activations, with each sequence's prompt, text and new tokens (padded with -1) along `sequence`."""
        longest = max(map(len, self.token_ids))
        ids = np.array([ids + [-1] * (longest - len(ids)) for ids in self.token_ids], np.int64)
        dataset = (xr.Dataset() if self.activations is None else self.activations).assign(
            prompt_text=store.label_variable("sequence", np.array(self.prompts, object)),
            text=store.label_variable("sequence", np.array(self.texts, object)),
            new_token_id=(("sequence", "new_token"), ids),
        )
        return dataset.assign_attrs(approximate=self.approximate) if self.approximate else dataset


def generate(
    model: Any,
    prompts: Any,
    hooks: Hooks = None,
    capture: str | Iterable[str] | None = None,
    layers: Indices = None,
    *,
    seed: int | None = None,
    column: str = "text",
    batch_size: int = 32,
    to: Any = None,
    draft: Any = None,
    **options: Any,
) -> Generation:
    """Go on from each prompt, with `hooks` in place, and capture variables for the prompt and every new token.

        out = generate(model, "The Eiffel Tower is in", hooks=[steer(...)], capture="post_mlp", max_new_tokens=20)

    `prompts` takes what `capture` does. `seed` makes sampling repeatable and leaves torch's random state alone. `to`
    is a `Run` to save the result in, as "generation". Other keywords (`do_sample`, `num_beams`, `streamer`, ...) are
    those of transformers' `generate`.

    `draft` guesses tokens ahead for the model to check in one pass, with the same result but for float ties:
    a small model, or True for an offloaded model's own low-bit copy. That is used by itself for one greedy prompt in
    float32 or float64, unless it is False. A draft takes prompts one at a time, so a seed samples as with batch_size=1.
    """
    if to is not None and not hasattr(to, "save"):
        raise TypeError(f"generate writes into a wb.Run, not into a {type(to).__name__}.")
    source = Prompts(model, prompts, column=column)
    samples = list(source)
    nothing_captured = capture is None or (isinstance(capture, list | tuple) and not capture)
    layout = None if nothing_captured or capture is None else Layout(model, capture, layers)
    if layout is not None:
        layout.check_labels(source.label_names)
    settings = Settings(model, options, len(samples))
    settings.check(samples, batch_size, layout)
    shortcuts = Shortcuts(model, anatomy_of(model))

    results: list[tuple[Sample, np.ndarray]] = []
    pieces = []
    with for_this_call(hooks, model), evaluating(model), torch.no_grad(), ExitStack() as stack:
        if layout is not None or active_wiring(model).sites:
            settings.refuse("assistant_early_exit", "its drafts skip layers that may be hooked")
            settings.refuse("guidance_scale", "it runs the model on a second prompt in between")
            options["disable_compile"] = True
        if shortcuts.allows("faster_kernels"):
            stack.enter_context(faster_products(input_device(model)))
        if seed is not None:
            stack.enter_context(seeded(from_all(seed)[0] if is_split(model) else seed))
        drafter = Drafter.chosen(model, draft, settings, samples, layout.variables if layout else ())
        first_token, started = None, time.perf_counter()
        for batch in batches(shortcuts, settings, samples, batch_size if drafter is None else 1):
            inputs = padded_inputs(model, [sample.row for sample in batch])
            recorder = None if layout is None else Recorder(model, layout, speculates=drafter is not None)
            watch = _Watch(settings.stopping_criteria(inputs["attention_mask"]), recorder)
            found, piece = _generate_batch(batch, inputs, settings, watch, recorder, drafter, len(results))
            results, first_token = results + found, first_token or watch.first_call
            pieces += [] if piece is None else [piece]
        total = time.perf_counter() - started
        activations = None if layout is None else store.concat(pieces).assign_attrs(as_attrs(origin(model, layout)))
    timing = Timing(
        (first_token or started) - started,
        total,
        sum(len(new) for _, new in results),
        drafter.tally if drafter else None,
    )
    tokenizer, nothing = getattr(model, "tokenizer", None), np.empty(0, np.int64)
    texts = [_continuation(tokenizer, nothing if settings.has_encoder else sample.ids, new) for sample, new in results]
    read = [_continuation(tokenizer, nothing, sample.ids) for sample, _ in results]
    generation = Generation(
        texts, [new.tolist() for _, new in results], activations, timing, read, **approximation(model)
    )
    if to is not None:
        to.save("generation", generation)
    return generation


class _Watch(StoppingCriteria):
    """Runs the user's stopping criteria, and notes where they ended each row: what follows there is padding."""

    def __init__(self, criteria: list[Any], recorder: Recorder | None) -> None:
        self.criteria, self._recorder = StoppingCriteriaList(criteria), recorder
        self.first_call: float | None = None
        self.ends: dict[int, int] = {}

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        self.first_call = self.first_call or time.perf_counter()
        with nullcontext() if self._recorder is None else self._recorder.paused():
            done = self.criteria(input_ids, scores, **kwargs)
        if self.criteria:
            self.ends = dict.fromkeys(done.nonzero()[:, 0].tolist(), input_ids.shape[1]) | self.ends
        return done


def _generate_batch(
    batch: Sequence[Sample],
    inputs: dict[str, Tensor],
    settings: Settings,
    watch: _Watch,
    recorder: Recorder | None,
    drafter: Drafter | None,
    first_number: int,
) -> tuple[list[tuple[Sample, np.ndarray]], xr.Dataset | None]:
    """Each returned sequence's prompt and new tokens, and their activations."""
    options = settings.options_for(batch, inputs["attention_mask"])
    width = settings.first_new_column(options, inputs["input_ids"].shape[1])
    with ExitStack() as stack:
        stack.enter_context(changed_state(history=history_of([sample.row for sample in batch], inputs)))
        prompt = batch[0].ids.tolist()
        speculation = stack.enter_context(drafter.running(prompt, recorder is not None)) if drafter else None
        options = options | {"return_dict_in_generate": True, "stopping_criteria": StoppingCriteriaList([watch])}
        if recorder is not None:
            stack.enter_context(recorder.recording())
            options["logits_processor"] = recorder.paused_for(settings.options.get("logits_processor") or ())
        output = settings.model.generate(**inputs, **options)
        if speculation is not None:
            speculation.stop_guessing()
        beams: Tensor | None = output.get("beam_indices")
        sequences = output.sequences.cpu().numpy()
        repeats = len(sequences) // len(batch)
        results = []
        for row, sequence in enumerate(sequences):
            new = sequence[width : watch.ends.get(row) if beams is None else width + int((beams[row] >= 0).sum())]
            ends = np.flatnonzero(np.isin(new, settings.ends))
            results.append((batch[row // repeats], new[: ends[0] + 1] if len(ends) else new))
        if recorder is None:
            return results, None
        prompts = {name: values.repeat_interleave(repeats, 0) for name, values in inputs.items()}
        return results, recorder.dataset(results, output.sequences, prompts, beams, first_number)


def _continuation(tokenizer: Any, prompt: np.ndarray, new: np.ndarray) -> str:
    if tokenizer is None:
        return " ".join(map(str, new))
    # Decoded on their own, the new tokens would lose their leading space with some tokenizers.
    before, whole = (
        tokenizer.decode(ids.tolist(), skip_special_tokens=True) for ids in (prompt, np.concatenate([prompt, new]))
    )
    return (
        whole[len(before) :] if whole.startswith(before) else tokenizer.decode(new.tolist(), skip_special_tokens=True)
    )
