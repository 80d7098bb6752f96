"""A hook is a function, and the variable and layers that it is called on."""

import hashlib
import operator
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from ..anatomy import anatomy_of
from ..anatomy.parallel import is_split
from ..anatomy.sites import ModuleOutput, Site
from ..anatomy.slices import Slices
from ..anatomy.variables import IN_BLOCKS, Point, V, named, unknown_variable

if TYPE_CHECKING:
    from .context import HookContext

HookFunction = Callable[[Tensor, "HookContext"], Tensor | None]
Indices = int | Iterable[int] | None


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


def variable_name(variable: Any) -> str:
    if not isinstance(variable, str):
        raise TypeError(f"A variable is a name such as 'post_mlp', or a module's path; got {variable!r}.")
    return named(variable) or variable


def integers(values: Indices, what: str) -> tuple[int, ...] | None:
    """One integer or several, as a tuple without repeats."""
    if values is None:
        return None
    try:
        is_one = not isinstance(values, Iterable) or getattr(values, "ndim", None) == 0
        many: Any = [values] if is_one else values
        plain = [value.item() if hasattr(value, "item") else value for value in many]
        found = tuple(dict.fromkeys(map(operator.index, plain)))
    except TypeError:
        raise TypeError(f"`{what}` takes an integer or a list of integers, not {values!r}.") from None
    if any(isinstance(value, bool) for value in plain):
        raise TypeError(f"`{what}` takes numbers, not a mask of booleans. Pass np.flatnonzero(mask).")
    if not found:
        raise ValueError(f"`{what}` is empty, so it would select nothing. Pass None for all.")
    return found


def in_range(indices: Iterable[int], size: int, what: str) -> list[int]:
    """Indices into `size` things, with negative ones counted from the end."""
    for index in indices:
        if not -size <= index < size:
            raise ValueError(f"There is no {what} {index}: there are {size}, numbered 0 to {size - 1}.")
    return list(dict.fromkeys(index % size for index in indices))


def sites_of(model: nn.Module, variable: str, layers: tuple[int, ...] | None) -> dict[Point, Site]:
    """Where a variable is in this model. An error says why, if it is not there."""
    if not isinstance(variable, V):
        modules = dict(model.named_modules(remove_duplicate=False))
        if not variable or variable not in modules:
            raise unknown_variable(variable, modules)
        if type(modules[variable]).forward is nn.Module.forward:
            raise ValueError(f"{variable!r} only holds other modules, and never runs. Hook one of them, by its path.")
    if layers is not None and variable not in IN_BLOCKS:
        raise ValueError(f"{variable} is not a variable of each block, so it takes no `layers`.")
    if not isinstance(variable, V):
        return {Point(variable): ModuleOutput(variable, slices=_slices_of(model, variable))}
    anatomy = anatomy_of(model)
    if not anatomy.has(variable):
        reason = anatomy.why_missing(variable)
        raise ValueError(f"This model has no {variable}: {reason}. wb.describe(model) lists what it has.")
    if layers is None:
        return {point: site for point, site in anatomy.sites.items() if point.variable == variable}
    points = [Point(variable, layer) for layer in in_range(layers, len(anatomy.blocks), "layer")]
    for point in points:
        if point not in anatomy.sites:
            having = list(anatomy.layers(variable))
            raise ValueError(f"This model has no {point}: {anatomy.reasons[point]}. Layers {having} have it.")
    return {point: anatomy.sites[point] for point in points}


def _slices_of(model: nn.Module, path: str) -> Slices | None:
    if not is_split(model):
        return None
    first_path = next(name for name, module in model.named_modules() if module is model.get_submodule(path))
    slices = anatomy_of(model).module_slices.get(first_path, "it was not seen to run on text alone")
    if isinstance(slices, str):
        raise ValueError(f"The output of {path} cannot be had whole in a model that is split over ranks: {slices}.")
    return slices


def call_text(function: str, *args: str, **options: Any) -> str:
    shown = {name: list(value) if isinstance(value, tuple) else value for name, value in options.items()}
    return f"{function}({', '.join([*args, *(f'{k}={v!r}' for k, v in shown.items() if v is not None)])})"


def function_digest(fn: Callable[..., Any]) -> str:
    """Changes with a function's code. What it reads from elsewhere can only be told from its results."""
    code = getattr(getattr(fn, "func", fn), "__code__", None)
    if code is None:
        return digest(type(fn).__qualname__.encode())
    constants = [value for value in code.co_consts if isinstance(value, int | float | str)]
    return digest(code.co_code, ascii((code.co_names, constants)).encode())


def digest(*parts: bytes) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]
