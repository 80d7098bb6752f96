"""Generate text with hooks and capture, on transformers' own `generate`."""

import time
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from .. import store
from ..anatomy.randomness import seeded
from ..decoding.batches import batches
from ..decoding.drafting import Drafter
from ..decoding.loop import Generated, generate_batch
from ..decoding.settings import Settings
from ..decoding.speculation import Drafted
from ..digests.simple import digest
from ..engine.kernels import faster_products
from ..execution.session import Session, Work
from ..hooks.scope import Hooks
from ..inputs.samples import Prompts, Sample
from ..progress import Advance, Progress
from ..results.layout import Layout
from ..results.origin import as_attrs
from ..variables.selection import Indices

if TYPE_CHECKING:
    from distributed import Client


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
    """What `generate` returns. Each list has an entry for each prompt, or for each of its returned sequences.

    Attributes
    ----------
    texts : list of str
        The new text, without special tokens.
    token_ids : list of list of int
        The new tokens, with the end-of-text token if one was generated.
    activations : Dataset or None
        What was captured, for the prompt and every new token.
    timing : Timing
        `first_token` and `total` in seconds, `tokens`, `tokens_per_second`, and `drafted` if it used a draft.
    prompts : list of str
        The prompts as the model read them, without special tokens.
    approximate : str or None
        How the model was approximated, if it was not run exactly.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> wb.generate(model, "One, two, three,", max_new_tokens=1).texts
    [' four']
    """

    texts: list[str]
    token_ids: list[list[int]]
    activations: xr.Dataset | None
    timing: Timing
    prompts: list[str]
    approximate: str | None = None

    def to_xarray(self) -> xr.Dataset:
        """Put all of the result into one Dataset.

        Returns
        -------
        Dataset
            The activations, with `prompt_text`, `text` and `new_token_id` (padded with -1) along `sequence`.

        Examples
        --------
        >>> model = wb.load("openai-community/gpt2")
        >>> wb.generate(model, "Hello", max_new_tokens=3).to_xarray().new_token_id.shape
        (1, 3)
        """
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
    client: "Client | None" = None,
    batch_tokens: int | None = None,
    progress: Progress = True,
    **options: Any,
) -> Generation:
    """Go on from each prompt, with hooks in place, and capture variables for the prompt and every new token.

    Parameters
    ----------
    model : torch.nn.Module
        A model that can generate.
    prompts : str, list, table or iterable
        What `capture` takes. A chat that ends with the assistant's words goes on from them.
    hooks : Hook, list of Hook or PrecomputeContext, optional
        They hold for this call.
    capture : str or list of str, optional
        The variables to keep.
    layers : int or list of int, optional
        The layers to capture. By default, all.
    seed : int, optional
        It makes sampling repeatable for the same prompts and batches, and leaves torch's random state alone.
    column : str
        The column of a table that holds the prompts.
    batch_size : int
        The most prompts in one batch.
    to : Run, optional
        A run to save the result in, as "generation".
    draft : bool or model, optional
        What guesses tokens ahead for the model to check in one pass: a small model, or True for an offloaded model's
        own low-bit copy. That is used by itself where it pays, unless this is False (docs/offloading.md).
    client : distributed.Client, optional
        Its workers do the work (docs/clusters.md).
    batch_tokens : int, optional
        The most tokens of prompts, with their padding, in one batch.
    progress : bool or callable
        Whether a bar appears after a second, given several batches, or a function of the fraction that is done.
    **options
        Those of transformers' `generate`, such as `max_new_tokens`, `do_sample`, `num_beams` and `streamer`.

    Returns
    -------
    Generation
        The new `texts` and `token_ids`, the `activations`, and the `timing`.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> out = wb.generate(model, "One, two, three,", capture="post_mlp", layers=6, max_new_tokens=2)
    >>> out.texts, out.activations.sizes["token"]
    ([' four,'], 8)
    """
    if to is not None and not hasattr(to, "save"):
        raise TypeError(f"generate writes into a wb.Run, not into a {type(to).__name__}.")
    if client is not None and options.get("streamer") is not None:
        raise ValueError("A streamer cannot follow a text that a worker generates. Leave client= out.")
    source = Prompts(model, prompts, column=column)
    samples = list(source)
    nothing_captured = capture is None or (isinstance(capture, list | tuple) and not capture)
    layout = None if nothing_captured or capture is None else Layout(model, capture, layers)
    if layout is not None:
        layout.check_labels(source.label_names)
    settings = Settings(model, options, len(samples))
    is_one_batch = len(samples) <= batch_size and batch_tokens is None

    with Session(
        model, hooks, client, batch_tokens, progress if callable(progress) else progress and not is_one_batch
    ) as session:
        settings.check(session, samples, batch_size, layout)
        drafter = Drafter.chosen(session.engine, draft, settings, samples, layout.variables if layout else ())
        seed = session.of_first_rank(seed)

        def begin(session: Session) -> Work[Sequence[Sample], Generated]:
            is_faster = session.engine.shortcuts.allows("faster_kernels")

            def work(batch: Sequence[Sample], advance: Advance) -> Generated:
                with (
                    faster_products(model) if is_faster else nullcontext(),
                    nullcontext() if seed is None else seeded(_seed_from(seed, batch[0].number)),
                ):
                    generated = generate_batch(batch, settings, layout, drafter)
                advance(len(batch))
                return generated

            return work

        size = batch_size if drafter is None else 1
        started, groups = time.perf_counter(), batches(session, settings, samples, size)
        with session.map(
            "generate", begin, groups, len, len(samples), settings.users_objects, draws=seed is None
        ) as results:
            parts = list(results)
        total, activations = time.perf_counter() - started, None
        if layout is not None:
            pieces = [part.activations for part in parts if part.activations is not None]
            activations = store.concat(pieces).assign_attrs(as_attrs(session.origin(layout)))

    new_ids, read = (
        [ids for part in parts for ids in part.token_ids],
        [samples[n].ids for part in parts for n in part.prompts],
    )
    drafted = Drafted.total([part.drafted for part in parts if part.drafted])
    tokenizer, nothing = getattr(model, "tokenizer", None), np.empty(0, np.int64)
    generation = Generation(
        [
            _continuation(tokenizer, nothing if settings.has_encoder else ids, new)
            for ids, new in zip(read, new_ids, strict=True)
        ],
        [ids.tolist() for ids in new_ids],
        activations,
        Timing(parts[0].first_token, total, sum(map(len, new_ids)), drafted),
        [_continuation(tokenizer, nothing, ids) for ids in read],
        session.marked(xr.Dataset()).attrs.get("approximate"),
    )
    if to is not None:
        to.save("generation", generation)
    return generation


def _seed_from(seed: int, first_prompt: int) -> int:
    """Each batch has a stream of its own, so that it does not matter where it runs."""
    return int(digest(f"{seed} {first_prompt}".encode()), 16) >> 1 if first_prompt else seed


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
