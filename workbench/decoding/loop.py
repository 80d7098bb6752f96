"""Generate from one batch of prompts, on transformers' own loop."""

import time
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from torch import Tensor
from transformers import StoppingCriteria, StoppingCriteriaList

from ..engine.padding import history_of, padded_inputs
from ..hooks.state import changed_state
from ..inputs.samples import Sample
from ..results.layout import Layout
from .drafting import Drafter
from .recording import Recorder
from .settings import Settings
from .speculation import Drafted


@dataclass(frozen=True)
class Generated:
    """For each sequence that came of a batch: its prompt's number and its new tokens. Times are in seconds."""

    prompts: list[int]
    token_ids: list[np.ndarray]
    activations: xr.Dataset | None
    first_token: float
    drafted: Drafted | None


def generate_batch(
    batch: Sequence[Sample], settings: Settings, layout: Layout | None, drafter: Drafter | None
) -> Generated:
    started, model, rows = time.perf_counter(), settings.model, [sample.row for sample in batch]
    inputs = padded_inputs(model, rows)
    options = settings.options_for(batch, inputs["attention_mask"])
    width = settings.first_new_column(options, inputs["input_ids"].shape[1])
    recorder = None if layout is None else Recorder(model, layout, speculates=drafter is not None)
    watch = _Watch(settings.stopping_criteria(inputs["attention_mask"]), recorder)
    options |= {"return_dict_in_generate": True, "stopping_criteria": StoppingCriteriaList([watch])}
    with ExitStack() as stack:
        stack.enter_context(changed_state(history=history_of(rows, inputs)))
        speculation = (
            stack.enter_context(drafter.running(rows[0].ids.tolist(), recorder is not None)) if drafter else None
        )
        if recorder is not None:
            stack.enter_context(recorder.recording())
            options["logits_processor"] = recorder.paused_for(options.get("logits_processor") or ())
        output = model.generate(**inputs, **options)
        if speculation is not None:
            speculation.stop_guessing()
        beams: Tensor | None = output.get("beam_indices")
        repeats, results, activations = len(output.sequences) // len(batch), [], None
        for row, sequence in enumerate(output.sequences.cpu().numpy()):
            new = sequence[width : watch.ends.get(row) if beams is None else width + int((beams[row] >= 0).sum())]
            ends = np.flatnonzero(np.isin(new, settings.ends))
            results.append((batch[row // repeats], new[: ends[0] + 1] if len(ends) else new))
        if recorder is not None:
            prompts = {name: values.repeat_interleave(repeats, 0) for name, values in inputs.items()}
            activations = recorder.dataset(results, output.sequences, prompts, beams, batch[0].number * repeats)
    numbers, new_ids = [sample.number for sample, _ in results], [new for _, new in results]
    return Generated(
        numbers,
        new_ids,
        activations,
        (watch.first_call or started) - started,
        speculation.tally if speculation else None,
    )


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
