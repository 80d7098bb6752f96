"""Some prompts that are generated from together, and what comes of them, in either loop."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import xarray as xr

from ..inputs.samples import Sample
from .speculation import Drafted


@dataclass(frozen=True)
class Job:
    """`streams` has the stream of random numbers for each returned sequence. `is_own` picks our token loop."""

    prompts: Sequence[Sample]
    streams: Sequence[int]
    is_own: bool

    def __len__(self) -> int:
        return len(self.prompts)


@dataclass(frozen=True)
class Reply:
    """One returned sequence: its number, that of its prompt, its new tokens and perhaps their log-probabilities."""

    number: int
    prompt: int
    ids: np.ndarray
    log_probs: list[float] | None


@dataclass(frozen=True)
class Generated:
    """`first_token` is in seconds from the job's start."""

    replies: list[Reply]
    activations: xr.Dataset | None
    first_token: float
    drafted: Drafted | None = None


def note_finished(error: BaseException, finished: Generated) -> None:
    """Let Ctrl-C or an error in the middle of a job carry what was finished by then."""
    vars(error)["finished"] = finished


def take_finished(error: BaseException) -> Generated | None:
    return vars(error).pop("finished", None)
