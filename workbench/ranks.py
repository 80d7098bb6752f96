"""One rank writes. This is for a process that holds a part of a model, and imports no torch.

Rank 0 posts what came of its work in the process group's key-value store, and so never waits for the others.
"""

import os
import pickle
from collections import Counter
from collections.abc import Callable
from typing import Any

_store: Any = None
_rank = 0
_posts: Counter[str] = Counter()
on_joining: list[Callable[[], None]] = []


def join(group: Any) -> None:
    """Note that this process shares a model with the other ranks of `group`."""
    global _store, _rank
    is_new, _store, _rank = _store is None, group.get_group_store(), group.rank()
    for notify in on_joining if is_new else ():
        notify()


def has_joined() -> bool:
    return _store is not None


def is_follower() -> bool:
    """Whether this process shares a model, and leaves the writing to rank 0."""
    return _rank > 0


def on_first[T](topic: str, work: Callable[[], T]) -> T:
    """Rank 0 does the work. The n-th call on a topic has the same result, or error, on every rank."""
    _posts[topic] += 1
    # The store may outlive the ranks that torchrun restarts.
    key = f"workbench/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{topic}/{_posts[topic]}"
    if is_follower():
        outcome = pickle.loads(_store.get(key))
        if isinstance(outcome, Exception):
            raise outcome
        return outcome
    try:
        result = work()
    except Exception as error:
        _store.set(key, pickle.dumps(for_others(error, 0)))
        raise
    _store.set(key, pickle.dumps(result))
    return result


def for_others(error: Exception, rank: int) -> Exception:
    """A copy of the error that another process can raise."""
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:  # of a local class, or holding a lock or a file
        copy = RuntimeError(repr(error))
    copy.add_note(f"Raised on rank {rank}.")
    return copy
