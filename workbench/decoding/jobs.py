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


class JobInterrupt(KeyboardInterrupt):
    """Ctrl-C in the middle of a job, with what was finished by then."""

    def __init__(self, finished: Generated) -> None:
        super().__init__()
        self.finished = finished
