"""Brings only those experts of a stack that the router chose, from the stack's cache or through the slots."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from torch import Tensor

from ..anatomy.trials import is_trial
from .lockstep import is_in_lockstep
from .streamer import Weight


def cached_first(stack: Weight, routed: Sequence[int]) -> list[int]:
    """The order in which to use these experts. The reading of those that are not cached starts now."""
    if is_in_lockstep() or is_trial.get():
        return list(routed)
    with stack.streamer.lock:
        order = sorted(routed, key=lambda index: index not in stack.cache)
        stack.streamer.start_with(_uncached(stack, order, order)[: stack.streamer.plan.slots])
    return order


@contextmanager
def holding_expert(stack: Weight, index: int, routed: Sequence[int] = ()) -> Iterator[Tensor]:
    """One expert's values. `routed` are all that are wanted just now, in order, and so worth reading ahead."""
    expert, cache = stack.experts[index], stack.cache
    with stack.streamer.in_turn(stack, None if index in cache else expert, index / len(stack.experts)):
        if not is_trial.get():
            cache.count(np.array([index]))
            if index in cache:
                yield cache.pool[cache.places[index]]
                return
        with stack.streamer.in_a_slot(expert, lambda: _after(stack, index, routed)) as values:
            if not is_trial.get():
                cache.offer(np.array([index]), values[None])
            yield values


def _after(stack: Weight, index: int, routed: Sequence[int]) -> list[Weight]:
    if is_in_lockstep():  # another pass may want any expert that this one skips, and it would come first
        rest, routed = list(itertools.takewhile(routed.__contains__, itertools.count(index + 1))), ()
    else:
        rest = list(routed[routed.index(index) + 1 :]) if routed else []
    return _uncached(stack, rest, routed)[: stack.streamer.plan.slots - 1]


def _uncached(stack: Weight, rest: Sequence[int], routed: Sequence[int]) -> list[Weight]:
    """The experts to read: of the `rest` of this stack, and then of the `routed` of its module's next stack."""
    module, following = stack.name.rpartition(".")[0], stack.streamer.next_in_pass(stack)
    siblings = [other for other in following if other.is_routed and other.name.rpartition(".")[0] == module]
    wanted = [(stack, i) for i in rest] + [(other, i) for other in siblings for i in sorted(routed)]
    return [each.experts[i] for each, i in wanted if i not in each.cache]
