"""Generate text with hooks and capture, on transformers' own `generate`."""

import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor
from transformers import StoppingCriteria, StoppingCriteriaList, StopStringCriteria

from .. import store
from ..anatomy import anatomy_of
from ..anatomy.attention import cache_among
from ..anatomy.probing import evaluating, forked_random_state, input_device
from ..engine.kernels import faster_products
from ..engine.shortcuts import Shortcuts, context_length
from ..engine.speculation import Drafted
from ..hooks.hook import Indices
from ..hooks.scope import Hooks, active_wiring, for_this_call
from ..hooks.state import changed_state
from ..hooks.tokens import History
from .drafting import Drafter
from .inputs import Prompts, Sample
from .layout import Layout
from .origin import as_attrs, origin
from .recording import Recorder

_NEW_TOKENS = 20  # transformers' own default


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

    def to_xarray(self) -> xr.Dataset:
        """The activations, with each sequence's prompt, text and new tokens (padded with -1) along `sequence`."""
        longest = max(map(len, self.token_ids))
        ids = np.array([ids + [-1] * (longest - len(ids)) for ids in self.token_ids], np.int64)
        return (xr.Dataset() if self.activations is None else self.activations).assign(
            prompt_text=store.label_variable("sequence", np.array(self.prompts, object)),
            text=store.label_variable("sequence", np.array(self.texts, object)),
            new_token_id=(("sequence", "new_token"), ids),
        )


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

    `draft` guesses tokens ahead for the model to check in one pass, which leaves the result as it is: a small model, or
    True for an offloaded model's own low-bit copy. That is used by itself for one greedy prompt, unless it is False.
    """
    if to is not None and not hasattr(to, "save"):
        raise TypeError(f"generate writes into a wb.Run, not into a {type(to).__name__}.")
    samples = list(Prompts(model, prompts, column=column))
    nothing_captured = capture is None or (isinstance(capture, list | tuple) and not capture)
    layout = None if nothing_captured or capture is None else Layout(model, capture, layers)
    settings = _Settings(model, options)
    settings.check(samples, batch_size, is_captured=layout is not None)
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
            stack.enter_context(forked_random_state(model))
            torch.manual_seed(seed)
        drafter = Drafter.chosen(model, draft, settings.__getitem__, len(samples), layout.variables if layout else ())
        first_token, started = None, time.perf_counter()
        for batch in _batches(shortcuts, settings, samples, batch_size if drafter is None else 1):
            recorder = None if layout is None else Recorder(model, layout, speculates=drafter is not None)
            watch = _Watch(settings.stopping_criteria())
            found, piece = _generate_batch(model, batch, settings, watch, recorder, drafter, len(results))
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
    texts = [_continuation(tokenizer, sample.ids, new) for sample, new in results]
    read = [_continuation(tokenizer, nothing, sample.ids) for sample, _ in results]
    generation = Generation(texts, [new.tolist() for _, new in results], activations, timing, read)
    if to is not None:
        to.save("generation", generation)
    return generation


class _Settings:
    """The options of one call, over the model's own generation config."""

    def __init__(self, model: Any, options: dict[str, Any]) -> None:
        if not hasattr(model, "generate"):
            raise TypeError(f"A {type(model).__name__} cannot generate text. Load a causal language model.")
        self.model, self.options = model, options
        if "attention_mask" in options:
            raise TypeError("Pass the mask with its ids, as the prompts: {'input_ids': ids, 'attention_mask': mask}.")
        self.criteria = list(options.pop("stopping_criteria", None) or ())
        self.stop_strings = self["stop_strings"]
        self.tokenizer: Any = options.pop("tokenizer", None) or getattr(model, "tokenizer", None)
        options["stop_strings"] = None
        if self.given("max_length") is None:
            options["max_new_tokens"] = next(n for n in (self["max_new_tokens"], _NEW_TOKENS) if n is not None)
        self.ends = np.atleast_1d([] if self["eos_token_id"] is None else self["eos_token_id"])
        if self["pad_token_id"] is None:
            options["pad_token_id"] = int(self.ends[0]) if len(self.ends) else 0

    def given(self, name: str) -> Any:
        return self.options.get(name, getattr(self.options.get("generation_config"), name, None))

    def __getitem__(self, name: str) -> Any:
        is_given = name in self.options or self.given(name) is not None
        return self.given(name) if is_given else getattr(self.model.generation_config, name, None)

    def stopping_criteria(self) -> list[Any]:
        return [*self.criteria, *([StopStringCriteria(self.tokenizer, self.stop_strings)] if self.stop_strings else [])]

    @property
    def counts_padding(self) -> bool:
        """Whether an option would take padding for tokens, and so make a text depend on the other prompts."""
        return bool(self.given("max_length") or self["min_length"] or self["no_repeat_ngram_size"])

    def refuse(self, name: str, reason: str) -> None:
        if self[name] and (name, self[name]) != ("guidance_scale", 1):
            raise ValueError(f"{name} does not go with hooks or capture: {reason}.")

    def check(self, samples: Sequence[Sample], batch_size: int, is_captured: bool) -> None:
        if self["token_healing"]:
            raise ValueError(
                "token_healing changes the prompt, so the new tokens cannot be told from it. Use model.generate."
            )
        if is_captured and cache_among((), self.options) is not None:
            raise ValueError("Capture covers the whole prompt, so it cannot start from a cache. Leave the cache out.")
        if batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, not {batch_size}.")
        if self.options.get("streamer") is not None and len(samples) > 1:
            raise ValueError(f"A streamer follows one prompt, and there are {len(samples)}. Generate them one by one.")
        context, longest = context_length(self.model), max(samples, key=lambda sample: len(sample.ids))
        new = self["max_new_tokens"] or (self.given("max_length") or 0) - len(longest.ids)
        if context is not None and len(longest.ids) + new > context:
            raise ValueError(
                f"Prompt {longest.number} has {len(longest.ids)} tokens, and {new} more would pass the model's context "
                f"of {context}. Shorten it, or ask for max_new_tokens={context - len(longest.ids)} at most."
            )


class _Watch(StoppingCriteria):
    """Runs the user's stopping criteria, and notes where they ended each row: what follows there is padding."""

    def __init__(self, criteria: list[Any]) -> None:
        self.criteria = StoppingCriteriaList(criteria)
        self.first_call: float | None = None
        self.ends: dict[int, int] = {}

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        self.first_call = self.first_call or time.perf_counter()
        done = self.criteria(input_ids, scores, **kwargs)
        if self.criteria:
            self.ends = dict.fromkeys(done.nonzero()[:, 0].tolist(), input_ids.shape[1]) | self.ends
        return done


def _batches(
    shortcuts: Shortcuts, settings: _Settings, samples: Sequence[Sample], size: int
) -> Iterator[Sequence[Sample]]:
    lengths = {len(sample.ids) for sample in samples}
    pads = len(lengths) == 1 or size == 1 or (not settings.counts_padding and shortcuts.allows("left_padding"))
    for _, run in itertools.groupby(samples, key=lambda sample: pads or len(sample.ids)):
        alike = list(run)
        yield from (alike[start : start + size] for start in range(0, len(alike), size))


def _generate_batch(
    model: Any,
    batch: Sequence[Sample],
    settings: _Settings,
    watch: _Watch,
    recorder: Recorder | None,
    drafter: Drafter | None,
    first_number: int,
) -> tuple[list[tuple[Sample, np.ndarray]], xr.Dataset | None]:
    """Each returned sequence's prompt and new tokens, and their activations."""
    width, device = max(len(sample.ids) for sample in batch), input_device(model)
    # A row is padded with its own first token, so that a repetition penalty sees no token that the prompt lacks.
    ids = torch.tensor(
        np.stack([np.pad(sample.ids, (width - len(sample.ids), 0), "edge") for sample in batch]), device=device
    )
    mask = torch.tensor([[0] * (width - len(sample.ids)) + [1] * len(sample.ids) for sample in batch], device=device)
    with ExitStack() as stack:
        stack.enter_context(changed_state(history=History(mask.bool(), [sample.number for sample in batch])))
        if drafter is not None:
            stack.enter_context(drafter.running(ids[0].tolist(), settings.ends.tolist(), recorder is not None))
        if recorder is not None:
            stack.enter_context(recorder.recording())
        options = settings.options | {
            "return_dict_in_generate": True,
            "stopping_criteria": StoppingCriteriaList([watch]),
        }
        output = model.generate(input_ids=ids, attention_mask=mask, **options)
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
        return results, recorder.dataset(
            results, output.sequences, mask.repeat_interleave(repeats, 0), beams, first_number
        )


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
