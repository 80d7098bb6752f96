"""What hooks take from the notebook: vectors, functions, and the variables that those functions read.

Each has a digest, by which a panel tells that it has changed and a saved config tells it from another.
"""

import dis
import inspect
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, is_dataclass
from functools import partial
from pathlib import Path
from types import CodeType, SimpleNamespace
from typing import Any

import numpy as np
import xxhash
from IPython.core.getipython import get_ipython

import workbench as wb

SMALL = 64_000_000  # bytes; a larger object is neither copied nor read whole before a run
_SAMPLED = 256  # values of each weight
_DEEPEST = 6
_RECORDS = (list, dict, set)


@dataclass(frozen=True, eq=False)
class Input:
    """An object of the user's, under the name that the panel shows. `read` gives it as it stands now."""

    name: str
    read: Callable[[], Any]

    def __repr__(self) -> str:
        return self.name


def notebook_names() -> dict[str, Any]:
    if (shell := get_ipython()) is None:
        return {}
    return {name: x for name, x in dict(shell.user_ns).items() if name[0] != "_" and name not in shell.user_ns_hidden}


def name_in_notebook(value: Any) -> str | None:
    return next((name for name, other in notebook_names().items() if other is value), None)


def after_each_cell(function: Callable[[], None]) -> Callable[[], None]:
    """Call `function` whenever a cell has run. Returns a function that ends this."""
    if (shell := get_ipython()) is None:
        return lambda: None

    def callback(_: object) -> None:
        function()

    shell.events.register("post_run_cell", callback)
    return lambda: shell.events.unregister("post_run_cell", callback)


def array_kind(value: Any) -> str | None:
    """The name of the array's class, or None for anything but a dense array with values."""
    if _is_a(value, "Tensor"):
        return None if value.is_sparse or value.is_meta else "Tensor"
    return next((name for name in ("ndarray", "DataArray") if _is_a(value, name)), None)


def is_capture(value: Any) -> bool:
    """Whether it is a capture or one variable of it, whose rows mean something only with their labels."""
    return (_is_a(value, "Dataset") or _is_a(value, "DataArray")) and bool(
        {"token", "sample"} & set(getattr(value, "dims", ()))
    )


def is_dictionary(value: Any) -> bool:
    """Whether it is a `wb.Features`, which is also the text of its own name."""
    return isinstance(value, str) and _is_a(value, "Features")


def as_numpy(array: Any) -> np.ndarray:
    if array_kind(array) != "Tensor":
        return np.asarray(array)
    is_narrow = array.is_floating_point() and array.element_size() < 4  # NumPy has no bfloat16
    return (array.float() if is_narrow else array).numpy(force=True)


def is_notebook_function(value: Any) -> bool:
    return inspect.isfunction(value) and value.__module__ == "__main__"


def globals_read(function: Any) -> dict[str, Any]:
    """The notebook's variables that a function reads, by name."""
    names = _globals(function, "LOAD_GLOBAL")
    return {name: function.__globals__[name] for name in names if name in function.__globals__}


def with_what_they_read(values: Mapping[str, Any]) -> dict[str, Any]:
    """These, and all that the functions and hooks among them read from the notebook, directly or through others."""
    found, waiting = dict(values), list(values.values())
    while waiting:
        function = _function_of(waiting.pop())
        for name, read in (globals_read(function) if is_notebook_function(function) else {}).items():
            if name not in found and not inspect.ismodule(read):
                found[name] = read
                waiting.append(read)
    return found


def records_among(values: Mapping[str, Any]) -> set[str]:
    """The names of what a hook may write to as it runs: lists, dicts and sets, and variables that it assigns."""
    found = with_what_they_read(values)
    functions = filter(is_notebook_function, map(_function_of, found.values()))
    assigned = {name for function in functions for name in _globals(function, "STORE_GLOBAL")}
    return assigned | {name for name, value in found.items() if isinstance(value, _RECORDS)}


def digest(value: Any) -> str:
    """Ten digits that change with an array's values, a function's code, and the contents of lists and dicts."""
    hashed = xxhash.xxh3_64()
    for part in _parts(value, _DEEPEST):
        hashed.update(ascii(part).encode() if isinstance(part, str) else part)
    return hashed.hexdigest()[:10]


def file_version(path: str) -> str:
    """A digest of a file's size and the time of its last change. It is empty if the file cannot be reached."""
    try:
        found = Path(path).expanduser().stat()
    except OSError, ValueError, RuntimeError:  # any text may be typed as a path
        return ""
    return digest((found.st_size, found.st_mtime_ns))


def edits_of_weights(model: Any) -> int:
    """How often the weights were written in place."""
    return sum(map(_edits_of, model.parameters()))


def model_digest(model: Any) -> str:
    """It reads only a sample of each weight, so it can be taken after every cell. Offloaded weights cannot change."""
    if hasattr(model, "offloading"):
        return digest((str(model.dtype), model.offloading.approximate))
    flat = (weight.detach().flatten() for weight in model.parameters() if not weight.is_meta)
    return digest((edits_of_weights(model), [values[:: len(values) // _SAMPLED + 1] for values in flat]))


def _is_a(value: Any, class_name: str) -> bool:
    """It goes by names, since the panels do not import torch."""
    return any(kind.__name__ == class_name for kind in type(value).__mro__)


def _edits_of(tensor: Any) -> int:
    """torch keeps this count for autograd, under a private name only."""
    return 0 if tensor.is_inference() else tensor._version


def _function_of(value: Any) -> Any:
    return getattr(value, "fn", None) if isinstance(value, wb.Hook) else value


def _globals(function: Any, operation: str) -> Iterator[str]:
    steps = (step for code in _codes(function.__code__) for step in dis.get_instructions(code))
    return (step.argval for step in steps if step.opname == operation)


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _parts(value: Any, depth: int) -> Iterator[Any]:
    """Texts and buffers to hash. Of an object that is not known here, only the type counts."""
    yield type(value).__qualname__
    if is_dictionary(value):
        yield repr(value)
        yield from _parts(value.module, depth)
    elif value is None or isinstance(value, str | bytes | int | float | complex | range | slice | np.generic):
        yield repr(value)
    elif (array_kind(value) or is_capture(value)) and value.nbytes > SMALL:
        size = value.shape if array_kind(value) else value.nbytes
        yield f"{size} {id(value)} {_edits_of(value) if array_kind(value) == 'Tensor' else ''}"
    elif array_kind(value):
        array = as_numpy(value)
        yield f"{array.shape} {value.dtype} {value['layer'].values if 'layer' in getattr(value, 'coords', ()) else ''}"
        yield pickle.dumps(array.tolist()) if array.dtype.hasobject else np.ascontiguousarray(array).view(np.uint8).data
    elif depth:
        for item in _items(value):
            yield from _parts(item, depth - 1)


def _items(value: Any) -> Iterable[Any]:
    if isinstance(value, wb.Hook):
        return value.fingerprint(), _function_of(value)
    if inspect.isfunction(value):
        codes = [(code.co_code, code.co_names, code.co_consts) for code in _codes(value.__code__)]
        enclosed = inspect.getclosurevars(value).nonlocals.values() if is_notebook_function(value) else ()
        return codes, value.__defaults__, value.__kwdefaults__, [x for x in enclosed if not isinstance(x, _RECORDS)]
    if is_capture(value):
        return [value[name] for name in value.variables]
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, SimpleNamespace) or (is_dataclass(value) and not isinstance(value, type)):
        return list(getattr(value, "__dict__", {}).items())
    if _is_a(value, "Module"):
        return [model_digest(value)]
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    return list(value.items()) if isinstance(value, dict) else list(value) if isinstance(value, list | tuple) else ()
