"""One rank writes. This is for a process that holds a part of a model, and imports no torch.

Rank 0 posts what came of its work in the process group's key-value store, and so never waits for the others.
"""

import pickle
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

_group: Any = None
_posts: Counter[str] = Counter()


def join(group: Any) -> None:
    """Note that this process shares a model with the other ranks of `group`."""
    global _group
    _group = group


def has_joined() -> bool:
    return _group is not None


def is_follower() -> bool:
    """Whether this process shares a model, and leaves the writing to rank 0."""
    return _group is not None and _group.rank() > 0


def on_first(topic: str, work: Callable[[], T]) -> T:
    """Rank 0 does the work. The n-th call on a topic has the same result, or error, on every rank."""
    if _group is None:
        return work()
    _posts[topic] += 1
    store, key = _group.get_group_store(), f"workbench/{topic}/{_posts[topic]}"
    if is_follower():
        outcome = pickle.loads(store.get(key))
        if isinstance(outcome, Exception):
            raise outcome
        return outcome
    try:
        result = work()
    except Exception as error:
        store.set(key, pickle.dumps(for_others(error, 0)))
        raise
    store.set(key, pickle.dumps(result))
    return result


def for_others(error: Exception, rank: int) -> Exception:
    """A copy of the error that another process can raise."""
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:  # of a local class, or holding a lock or a file
        copy = RuntimeError(repr(error))
    copy.add_note(f"Raised on rank {rank}.")
    return copy
