"""Generate text with hooks and capture."""

from __future__ import annotations  # `inspect.signature` would evaluate the names that are not imported

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
import xarray as xr

from ..anatomy.randomness import seeded
from ..decoding.batches import jobs_of
from ..decoding.continuation import stream_of
from ..decoding.drafting import Drafter
from ..decoding.gathering import Results
from ..decoding.jobs import Generated, Job
from ..decoding.settings import Settings
from ..decoding.with_own_loop import generate_texts
from ..decoding.with_transformers import generate_batch
from ..digests.simple import digest
from ..engine.kernels import faster_products
from ..execution.fitting import require_fit
from ..execution.session import Session, Work
from ..hooks.scope import Hooks
from ..inputs.samples import Prompts, Sample
from ..progress import Advance, Progress
from ..results.layout import Layout
from ..variables.selection import Indices
from .generation import Generation, generation_of

if TYPE_CHECKING:
    from distributed import Client

_FEWER = "Lower max_new_tokens, or capture fewer layers."
_FEWER_OR_STORED = "Lower max_new_tokens, capture fewer layers, or write them to a store with to=."


def generate(
    model: Any,
    prompts: Any,
    hooks: Hooks = None,
    capture: str | Iterable[str] | None = None,
    layers: Indices = None,
    *,
    seed: int | None = None,
    column: str = "text",
    log_probs: bool = False,
    batch_size: int | None = None,
    to: Any = None,
    overwrite: bool = False,
    draft: Any = None,
    client: Client | None = None,
    batch_tokens: int | None = None,
    progress: Progress = True,
    **options: Any,
) -> Generation:
    """Go on from each prompt, with hooks in place, and capture variables for the prompt and every new token.

    After Ctrl-C or an error, the finished texts are the exception's attribute `generation`. In a notebook, that is
    `sys.last_value.generation`.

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
        It makes sampling repeatable, and leaves torch's random state alone. Each prompt has its own stream of random
        numbers, so its text does not depend on the other prompts.
    column : str
        The column of a table that holds the prompts.
    log_probs : bool
        Whether the result has each new token's log-probability.
    batch_size : int, optional
        The most prompts that run at once. By default, as many as pay and fit in memory.
    to : path or Run, optional
        A store to write the activations to while generating, or a run to save the whole result in, as "generation".
    overwrite : bool
        Whether to replace a store that exists.
    draft : bool or model, optional
        What guesses tokens ahead for the model to check in one pass: a small model, or True for an offloaded model's
        own low-bit copy. That is used by itself where it pays, unless this is False (docs/offloading.md).
    client : distributed.Client, optional
        Its workers do the work (docs/clusters.md).
    batch_tokens : int, optional
        The most tokens of prompts in one forward pass, in place of the engine's own choice.
    progress : bool or callable
        Whether a bar appears after a second, unless there is a streamer, or a function of the fraction that is done.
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
    is_stored = isinstance(to, str | os.PathLike)
    if to is not None and not (is_stored or hasattr(to, "save")):
        raise TypeError(f"generate writes into a store's path or a wb.Run, not into a {type(to).__name__}.")
    if getattr(to, "is_closed", False):
        raise RuntimeError("The run in to= is closed, so it could not keep the texts. Open it with resume=True.")
    if overwrite and not is_stored:
        raise ValueError("overwrite= is about a store. Name one with to=.")
    if client is not None and options.get("streamer") is not None:
        raise ValueError("A streamer cannot follow a text that a worker generates. Leave client= out.")
    source = Prompts(model, prompts, column=column)
    samples = list(source)
    nothing_captured = capture is None or (isinstance(capture, list | tuple) and not capture)
    layout = None if nothing_captured or capture is None else Layout(model, capture, layers)
    if layout is not None:
        layout.check_labels(source.label_names)
    elif is_stored:
        raise ValueError(
            "A store holds activations, so name some with capture=. To keep only texts, pass to= a wb.Run."
        )
    settings = Settings(model, options, len(samples), batch_size, log_probs)
    shows_progress = progress if callable(progress) else progress and options.get("streamer") is None

    with ExitStack() as stack:
        session = stack.enter_context(Session(model, hooks, client, batch_tokens, shows_progress))
        settings.check(session, samples, layout)
        require_fit(session.hooks, (sample.row for sample in samples))
        if layout is not None:
            layout.mark_edits(session.engine.wiring)
        if layout is not None and is_stored:
            settings.require_room(session, [max(samples, key=settings.longest)], layout, _FEWER)
        elif layout is not None:
            settings.require_room(session, samples, layout, _FEWER_OR_STORED)
        drafter = Drafter.chosen(session.engine, draft, settings, samples, layout.variables if layout else ())
        seed = session.of_first_rank(seed)
        streams = _streams(session, settings, samples, seed)
        jobs = jobs_of(session, settings, samples, streams, drafter is not None, layout if is_stored else None)
        if settings.cache is not None and len(jobs := list(jobs)) > 1:
            raise ValueError(
                "A cache of your own serves one batch, and these prompts need several. Leave it out: what the prompts "
                "share is then computed once."
            )
        results = Results(session, layout, to if is_stored else None, overwrite)

        def begin(session: Session) -> Work[Job, Generated]:
            return lambda job, advance: _run(session, job, settings, layout, drafter, seed is not None, advance)

        ending = results.collect(
            session.map("generate", begin, jobs, len, len(samples), settings.users_objects, seed is None)
        )
        if ending is not None:  # told of it, the session does not complain of hooks that had no chance to fire
            stack.pop_all().__exit__(type(ending), ending, ending.__traceback__)
    if ending is not None and not any(part.replies for part in results.parts):
        raise ending
    approximate = session.marked(xr.Dataset()).attrs.get("approximate")

    def gathered() -> Generation:
        return generation_of(results.parts, samples, settings, results.activations(), results.seconds, approximate)

    try:
        generation = gathered()
    except KeyboardInterrupt as late:  # decoding many texts and joining their activations takes a while
        ending, generation = late, gathered()
    if to is not None and not is_stored and not isinstance(ending, Exception):
        to.save("generation", generation)
    if ending is not None:
        ending.generation = generation  # type: ignore[attr-defined]
        ending.add_note(
            f"{len(generation.texts)} of {len(streams)} texts were finished. They are in sys.last_value.generation."
        )
        raise ending
    return generation


def _streams(session: Session, settings: Settings, samples: Sequence[Sample], seed: int | None) -> list[int]:
    """For each returned sequence. A prompt that comes again gets other streams, unless it is a twin."""
    if seed is None:
        seed = session.of_first_rank(int(torch.randint(1 << 62, (), device="cpu"))) if settings["do_sample"] else 0
    met, streams = Counter[str](), list[int]()
    for sample in samples:
        key = digest(sample.ids.tobytes())
        met[key] += not sample.is_twin
        first = (met[key] - 1) * settings.repeats
        streams += [stream_of(seed, sample.ids, repeat) for repeat in range(first, first + settings.repeats)]
    return streams


def _run(
    session: Session,
    job: Job,
    settings: Settings,
    layout: Layout | None,
    drafter: Drafter | None,
    is_seeded: bool,
    advance: Advance,
) -> Generated:
    engine = session.engine
    has_users_code = any(hook.is_users for _, hook in engine.wiring.hooks()) or any(settings.users_objects)
    with ExitStack() as stack:
        if is_seeded and (has_users_code or not job.is_own):  # our loop draws from the streams alone
            stack.enter_context(seeded(job.streams[0]))
        if job.is_own:
            return generate_texts(engine, job, settings, layout, drafter, advance)
        if engine.shortcuts.allows("faster_kernels"):
            stack.enter_context(faster_products(engine.model))
        return generate_batch(job, settings, layout, advance)
