"""Progress of long work: a bar, nothing, or the caller's own function of the fraction that is done."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm.auto import tqdm

from .ranks import is_follower

Progress = bool | Callable[[float], object]
Advance = Callable[[float], object]  # it is told each amount of work that is done


def within(progress: Progress, start: float, stop: float) -> Progress:
    """For the round of a call that goes from one fraction of its work to another. Each round has a bar of its own."""
    return (lambda done: progress(start + done * (stop - start))) if callable(progress) else progress


@contextmanager
def reporting(progress: Progress, what: str, total: float | None, **style: Any) -> Iterator[Advance]:
    """Gives a function to call with each amount done. An exception from the caller's function ends the work."""
    done = 0.0

    def advance(amount: float) -> None:
        nonlocal done
        if total and (done + amount > total or math.isclose(done + amount, total)):
            amount = total - done  # rounding must not pass the end, nor stop short of it, where Jupyter turns a bar red
        done += amount
        bar.update(amount)
        if callable(progress) and total:
            progress(done / total)

    is_quiet = callable(progress) or not progress or is_follower()
    with tqdm(desc=what, total=total, delay=1, disable=is_quiet, **style) as bar:
        yield advance
