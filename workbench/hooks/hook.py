"""A hook is a function, and the variable and layers that it is called on."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ..digests.simple import function_digest
from ..variables.names import variable_name
from ..variables.selection import Indices, integers

if TYPE_CHECKING:
    from .context import HookContext

HookFunction = Callable[[Tensor, "HookContext"], Tensor | None]


class Hook:
    """Call `fn(x, ctx)` on a variable whenever the model computes it.

        Hook("post_mlp", lambda x, ctx: x * 0.5, layers=[4, 5])

    `variable` is a `HookVariableNames` or the path of any module. `fn` gets its own copy of the tensor, and returns a
    replacement, or None to pass that copy on. `layers=None` means all that have the variable; negative layers count
    from the last. With `backward=True`, `fn` gets and may replace the gradient instead.
    """

    def __init__(self, variable: str, fn: HookFunction, layers: Indices = None, backward: bool = False) -> None:
        if not callable(fn):
            raise TypeError(f"A hook needs a function fn(x, ctx), not {fn!r}.")
        self.variable = variable_name(variable)
        self.fn = fn
        self.layers = integers(layers, "layers")
        self.backward = backward

    def __repr__(self) -> str:
        name = getattr(self.fn, "__name__", type(self.fn).__name__)
        return call_text("Hook", repr(str(self.variable)), name, layers=self.layers, backward=self.backward or None)

    def fingerprint(self) -> str:
        """What a store records of the hook, to resume only with the same."""
        return f"{self!r} {function_digest(self.fn)}"


class Edit(Hook):
    """A hook of our own. It never writes to its input and treats each token alone, so tokens may be regrouped freely.

    `per_sample` says that it treats a token differently from one sample to the next, so that samples cannot share it.
    `data` gives a digest of the values that `text` does not show.
    """

    def __init__(
        self,
        variable: str,
        fn: HookFunction,
        layers: Indices = None,
        *,
        text: str = "",
        data: Callable[[], str] = str,
        per_sample: bool = False,
    ) -> None:
        super().__init__(variable, fn, layers)
        self.text, self.data, self.per_sample = text, data, per_sample
        self.first_position = 0

    def __repr__(self) -> str:
        return self.text

    def fingerprint(self) -> str:
        return f"{self.text} {self.data()}".strip()


def call_text(function: str, *args: str, **options: Any) -> str:
    shown = {name: list(value) if isinstance(value, tuple) else value for name, value in options.items()}
    return f"{function}({', '.join([*args, *(f'{k}={v!r}' for k, v in shown.items() if v is not None)])})"
