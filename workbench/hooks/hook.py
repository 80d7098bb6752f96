"""A hook is a function, and the variable and layers that it is called on."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast

import numpy as np
from torch import Tensor

from ..digests.reach import Reach
from ..digests.simple import function_digest
from ..variables.names import V, as_variable
from ..variables.selection import Indices, integers
from .context import HookContext
from .derived import DerivedValue

HookFunction = Callable[[Tensor, HookContext], Tensor | None]
# Names in code that may tell one sample from another.
_ABOUT_SAMPLES = ("samples", "tokens", "chosen", "steer", "ablate", "replace", "noise", "project_out", "clamp")


class Hook:
    """Call `fn(x, ctx)` on a variable whenever the model computes it.

    Parameters
    ----------
    variable : str or Features
        A name such as "post_mlp", the path of any module, or a dictionary.
    fn : callable
        It gets its own copy of the tensor and a context (docs/hooks.md), and returns a tensor of the same shape, or
        None to pass that copy on.
    layers : int or list of int, optional
        By default, all that have the variable. Negative ones count from the last.
    backward : bool
        If true, `fn` gets the variable's gradient instead, and may replace that.
    tokenwise : bool
        Your word that `fn` treats each token alone and keeps nothing, so that every shortcut stays on. It may then get
        each token as a row of its own, and not get tokens that no result depends on.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> halve = wb.Hook("post_mlp", lambda x, ctx: x * 0.5, layers=[4, 5], tokenwise=True)
    >>> wb.score(model, "The Eiffel Tower is in", wb.log_prob(" Paris"), hooks=halve).dims
    ('sample',)
    """

    is_users = True  # so it gets a copy, and nothing is known of what it does
    first_position = 0  # that it can change

    def __init__(
        self,
        variable: str,
        fn: HookFunction,
        layers: Indices = None,
        backward: bool = False,
        *,
        tokenwise: bool = False,
    ) -> None:
        if not callable(fn):
            raise TypeError(f"A hook needs a function fn(x, ctx), not {fn!r}.")
        self.variable, self.layers = as_variable(variable), integers(layers, "layers")
        self.fn, self.backward, self.tokenwise = fn, backward, tokenwise

    def __call__(self, x: Tensor, ctx: HookContext) -> Tensor | None:
        return self.fn(x, ctx)

    def __repr__(self) -> str:
        name = getattr(self.fn, "__name__", type(self.fn).__name__)
        options = {"layers": self.layers and list(self.layers), "backward": self.backward, "tokenwise": self.tokenwise}
        return call_text("Hook", repr(str(self.variable)), name, **{key: x for key, x in options.items() if x})

    def acts_on(self, value: DerivedValue, ctx: HookContext) -> bool:
        """Do its work on a derived variable, if it has a way that is cheaper than a call on all the values."""
        return False

    def differs_by_sample(self) -> bool:
        """Whether it may treat a token differently from one sample to the next, so that samples cannot share it."""
        reach = self.reach()
        return not self.tokenwise or reach.holds_state or not reach.names.isdisjoint(_ABOUT_SAMPLES)

    def effects(self, rows: Sequence[Any]) -> list[tuple[np.ndarray, Hashable]]:
        """For each `Row`: the tokens that it may change, and a key that is equal where it does the same."""
        differs = self.differs_by_sample()
        return [(np.ones(len(row.ids), bool), object() if differs else None) for row in rows]

    def reach(self) -> Reach:
        return Reach.of(self.fn if type(self) is Hook else self)

    def is_replayable(self) -> bool:
        """Whether it asks the same of the device in every step of generation, and does nothing else."""
        return False

    def may_lift_the_mask(self) -> bool:
        return self.variable in (V.POST_MASK_ATTN_WEIGHTS, V.ATTN_PROBS)

    def fingerprint(self) -> str:
        """What a result records of the hook."""
        return " ".join([repr(self), function_digest(self.fn), *self._of_variable()])

    def _of_variable(self) -> list[str]:
        """What a fingerprint must say of the variable besides its name."""
        return [self.variable.fingerprint()] if self.variable.is_derived else []


class InternalHook(Hook):
    """The library's own function. It treats each token alone, and gets no copy, as it never writes to its input."""

    is_users = False

    def __init__(self, variable: str, fn: HookFunction, layers: Indices = None, text: str = "") -> None:
        super().__init__(variable, fn, layers, tokenwise=True)
        self._text = text

    def __repr__(self) -> str:
        return self._text or f"The reading of {self.variable}"

    def differs_by_sample(self) -> bool:
        return True

    def fingerprint(self) -> str:
        return repr(self)


class LazyHook(InternalHook):
    """Its function gets a derived variable as a `DerivedValue`."""

    def acts_on(self, value: DerivedValue, ctx: HookContext) -> bool:
        self.fn(cast(Any, value), ctx)
        return True


def call_text(function: str, *args: str, **options: Any) -> str:
    return f"{function}({', '.join([*args, *(f'{name}={value!r}' for name, value in options.items())])})"
