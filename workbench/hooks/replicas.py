"""The copies of a model that `DataParallel` makes for each batch, one for each GPU, and runs on threads of their own.

A replica starts with the model's attributes, so our wrappers would lead it back to the model. It also holds a copy of
every weight, so nothing here may keep it alive, or put it in a cycle that would wait for the garbage collector.
"""

import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch import nn

from ..anatomy.overrides import Override

_turns: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()


def redirect(replica: nn.Module, entry: Callable[..., Any]) -> None:
    """Take the model's wrappers off a new replica. If `forward` had any, its calls now go to `entry`.

    That is called as `entry(replica, its own forward, *args, **kwargs)`.
    """
    overrides = {name: value for name, value in vars(replica).items() if isinstance(value, Override)}
    for name in overrides:
        del vars(replica)[name]
    if "forward" in overrides:
        vars(replica)["forward"] = partial(_enter, entry, weakref.ref(replica), overrides["forward"].shadowed)


def _enter(entry: Callable[..., Any], reference: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    replica = reference()
    return entry(replica, forward or type(replica).forward.__get__(replica), *args, **kwargs)


def turn_of(model: nn.Module) -> AbstractContextManager[Any]:
    """Hooked passes of a model's replicas take turns, since a user's function may hand a value on to the next layer.

    The GPUs still work side by side, as a pass only queues their work.
    """
    return _turns.setdefault(model, threading.RLock())
