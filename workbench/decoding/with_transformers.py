"""Generate from one batch of prompts on transformers' loop: for beam search, and all else that ours does not do."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessorList, StoppingCriteria, StoppingCriteriaList

from ..engine.padding import history_of, padded_inputs
from ..hooks.state import changed_state
from ..progress import Advance
from ..results.layout import Layout
from .choosing import no_token_error, picked
from .continuation import Rules
from .jobs import Generated, Job, Reply, note_finished
from .prepared import WARPERS, warpers_of
from .retracing import Recorder
from .settings import Settings


def generate_batch(job: Job, settings: Settings, layout: Layout | None, advance: Advance) -> Generated:
    """`advance` is told of the share of a prompt that each step does."""
    started, model, rows = time.perf_counter(), settings.model, [sample.row for sample in job.prompts]
    inputs = padded_inputs(model, rows)
    options = settings.options_for(job.prompts, inputs["attention_mask"])
    width, repeats = settings.first_new_column(options, inputs["input_ids"].shape[1]), settings.repeats
    recorder = None if layout is None else Recorder(model, layout, settings["use_cache"] is not False)
    share = len(job) / (settings.new_tokens(inputs["input_ids"].shape[1]) + 1)
    watch = _Watch(settings.stopping_criteria(inputs["attention_mask"]), recorder, partial(advance, share))
    options |= {"return_dict_in_generate": True, "stopping_criteria": StoppingCriteriaList([watch])}
    options |= {"output_logits": True} if settings.gives_log_probs else {}
    processors = list(options.get("logits_processor") or ())
    if settings.samples_by_streams:
        processors.append(_Draw(job, Rules(samples=True, warpers=warpers_of(settings)), width, repeats))
        options |= dict.fromkeys(WARPERS) | {"logits_processor": LogitsProcessorList(processors)}

    def replies(sequences: Tensor, beams: Tensor | None = None, scores: Tensor | None = None) -> list[Reply]:
        found = []
        for row, sequence in enumerate(sequences.cpu().numpy()):
            new = sequence[width : watch.ends.get(row) if beams is None else width + int((beams[row] >= 0).sum())]
            ends, prompt = np.flatnonzero(np.isin(new, settings.ends)), job.prompts[row // repeats].number
            new = new[: ends[0] + 1] if len(ends) else new
            log_probs = None if scores is None else scores[row, : len(new)].tolist()
            found.append(Reply(prompt * repeats + row % repeats, prompt, new, log_probs))
        return found

    with ExitStack() as stack:
        stack.enter_context(changed_state(history=history_of(rows, inputs)))
        if recorder is not None:
            stack.enter_context(recorder.recording())
            options["logits_processor"] = recorder.paused_for(processors)
        try:
            output = model.generate(**inputs, **options)
        except BaseException as error:
            so_far = replies(watch.latest) if watch.latest is not None and (settings["num_beams"] or 1) == 1 else []
            done = [x for row, x in enumerate(so_far) if row in watch.ends or np.isin(x.ids[-1:], settings.ends).any()]
            note_finished(error, Generated(done, None, (watch.first_call or started) - started))
            raise
        beams, activations = output.get("beam_indices"), None
        scores = _log_probs(output.logits, output.sequences[:, width:], beams) if settings.gives_log_probs else None
        found = replies(output.sequences, beams, scores)
        if recorder is not None:
            results = [(job.prompts[row // repeats], reply.ids) for row, reply in enumerate(found)]
            prompts = {name: values.repeat_interleave(repeats, 0) for name, values in inputs.items()}
            activations = recorder.dataset(results, output, prompts, found[0].number)
    advance(max(0, len(job) - watch.steps * share))
    return Generated(found, activations, (watch.first_call or started) - started)


def _log_probs(logits: Sequence[Tensor], new: Tensor, beams: Tensor | None) -> Tensor:
    """(sequence, step). A beam's token was picked from the logits of the row that `beams` names."""
    rows = torch.arange(len(new), device=new.device)[:, None].expand_as(new) if beams is None else beams.clamp(min=0)
    steps = zip(logits, rows.T, new.clamp(min=0).T, strict=False)
    return torch.stack([scores.float().log_softmax(-1)[row, token] for scores, row, token in steps], 1).cpu()


class _Draw:
    """The last logits processor. It samples as our loop does, and leaves transformers no other token to draw."""

    def __init__(self, job: Job, rules: Rules, width: int, repeats: int) -> None:
        self._job, self._rules, self._width, self._repeats = job, rules, width, repeats

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        step = ids.shape[1] - self._width
        tokens, is_sound = picked(scores, self._rules, [(stream, step) for stream in self._job.streams])
        if not all(sound := is_sound.tolist()):
            raise no_token_error(self._job.prompts[sound.index(False) // self._repeats].number)
        return torch.full_like(scores, -torch.inf).scatter_(1, tokens[:, None], 0)


class _Watch(StoppingCriteria):
    """Runs the user's stopping criteria, and notes where they ended each row: what follows there is padding."""

    def __init__(self, criteria: list[Any], recorder: Recorder | None, on_step: Callable[[], object]) -> None:
        self.criteria, self._recorder, self._on_step = StoppingCriteriaList(criteria), recorder, on_step
        self.steps = 0
        self.first_call: float | None = None
        self.latest: Tensor | None = None
        self.ends: dict[int, int] = {}

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        if self.first_call is None:
            input_ids[:1, -1:].cpu()  # a GPU has only queued the token so far, and this waits for it
            self.first_call = time.perf_counter()
        with nullcontext() if self._recorder is None else self._recorder.paused():
            done = self.criteria(input_ids, scores, **kwargs)
        if self.criteria:
            self.ends = dict.fromkeys(done.nonzero()[:, 0].tolist(), input_ids.shape[1]) | self.ends
        self.latest, self.steps = input_ids, self.steps + 1
        self._on_step()
        return done
