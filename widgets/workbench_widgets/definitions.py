"""The first lines of a result's code, which make its model and its inputs again in a new kernel.

What no line can spell out, such as a vector, is kept in a file whose name holds a digest of its content.
"""

import ast
import contextlib
import inspect
import io
import keyword
import math
import sys
import tempfile
import textwrap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

from .bars import without_bars
from .calls import Call, program
from .inputs import (
    SMALL,
    array_kind,
    as_numpy,
    digest,
    edits_of_weights,
    globals_read,
    is_capture,
    is_dictionary,
    is_notebook_function,
    model_digest,
    name_in_notebook,
)

_MODULES = {"wb": "workbench", "np": "numpy", "xr": "xarray", "torch": "torch", "pickle": "pickle"}
_OWN_NAMES = {*_MODULES, "model", "prompt", "out", "plain", "effect", "patterns", "prompts", "pairs", "acts", "folder"}
_OWN_NAMES |= {"edges", "circuits", "curve", "held_out"}
_LONGEST_LITERAL = 200


@dataclass(frozen=True)
class _Stored:
    """An object in a file. `write` puts it into a folder and gives its path, and `reading` gives code for that."""

    name: str
    write: Callable[[Path], Path]
    reading: Callable[[str], str]
    is_small: bool = True
    name_in_notebook: str | None = None


class _ChangedError(Exception):
    """A large object, of which no copy was taken, is no longer as the result had it."""


@dataclass
class Definitions:
    """Small objects are copied when they are added, so the code stays true to the result if they change later.

    Large ones are written only when the result is saved.
    """

    model: Any
    _values: dict[str, Any]  # what each name stands for
    _imports: set[str] = field(default_factory=set)
    _steps: dict[str, str | _Stored] = field(default_factory=dict)
    _written: dict[tuple[Path, str], Path] = field(default_factory=dict)

    @classmethod
    def of(cls, model: Any, has_changed: bool, inputs: Mapping[str, Any]) -> Definitions:
        """`has_changed` says that the model is known to differ from its checkpoint."""
        definitions = cls(model, dict(inputs), _steps={"model": _loading(model, has_changed)})
        for name, value in inputs.items():
            definitions._add(name, value)
        return definitions

    def before(self, lines: Iterable[str], folder: Path, with_large: bool) -> str:
        """A program of the definitions and these lines. The files that it reads are written into `folder`."""
        steps = (self._line(step, folder.absolute(), with_large) for step in self._steps.values())
        return program(*steps, *lines, imports=self._imports)

    def _line(self, step: str | _Stored, folder: Path, with_large: bool) -> str:
        if isinstance(step, str):
            return step
        if not (step.is_small or with_large):
            return _left_out(step.name, "it is large, so only Save to a run keeps a copy", step.name_in_notebook)
        if not ((path := self._written.get((folder, step.name))) and path.exists()):
            folder.mkdir(parents=True, exist_ok=True)
            try:
                path = self._written[folder, step.name] = step.write(folder)
            except _ChangedError:
                return _left_out(step.name, "it has changed since this result was made")
        return f"{step.name} = {step.reading(str(path))}"

    def _add(self, name: str, value: Any) -> None:
        if name in self._steps:
            return
        self._steps[name] = ""  # a function may call itself
        step = self._step(name, value)
        del self._steps[name]  # so that it follows those that it needs
        self._steps[name] = step

    def _step(self, name: str, value: Any) -> str | _Stored:
        if value is self.model:
            return f"{name} = model"
        if (importing := _import_of(name, value)) is not None:
            self._imports.add(importing)
            return ""
        if _is_literal(value):
            return f"{name} = {value!r}"
        if array_kind(value) and not is_capture(value) and getattr(value.dtype, "kind", "f") in "biufc":
            return self._array(name, value)
        if is_dictionary(value) and _has_a_format(value.module):
            return _dictionary(name, value)
        source, needed = _source_of(name, value)
        if source and all(self._is_free(other, each) for other, each in needed.items()):
            for other, each in needed.items():
                self._add(other, each)
            return f"\n{source}\n"
        return self._pickled(name, value)

    def _is_free(self, name: str, value: Any) -> bool:
        """Whether a function can read `value` under this name, although the code has names of its own."""
        if name in _OWN_NAMES:
            return value is (self.model if name == "model" else sys.modules.get(_MODULES.get(name, "")))
        return self._values.get(name, value) is value

    def _array(self, name: str, value: Any) -> _Stored:
        kind, before, opening, closing = array_kind(value), digest(value), "", ""
        copy = as_numpy(value).copy() if value.nbytes <= SMALL else None
        self._imports.add("import numpy as np")
        if kind == "Tensor":
            self._imports.add("import torch")
            opening, closing = "torch.tensor(", f", dtype={value.dtype}, device={str(value.device)!r})"
        elif kind == "DataArray":
            self._imports.add("import xarray as xr")
            labels = {
                str(dim): x.values.tolist()
                for dim, x in value.coords.items()
                if dim in ("layer", "head", "kv_head") or x.dims == (dim,)
            }
            opening, closing = "xr.DataArray(", f", dims={list(value.dims)}, coords={labels})"

        def write(folder: Path) -> Path:
            if copy is None and digest(value) != before:
                raise _ChangedError
            np.save(path := folder / f"{name}-{before}.npy", as_numpy(value) if copy is None else copy)
            return path

        return _Stored(name, write, lambda path: f"{opening}np.load({path!r}){closing}", copy is not None, name)

    def _pickled(self, name: str, value: Any) -> str | _Stored:
        try:
            cloudpickle.dump(value, file := _SmallFile())
        except Exception as error:  # an object's own code runs here, and may raise anything
            return _left_out(name, f"it cannot be kept in a file ({error})", name_in_notebook(value))
        content = file.getvalue()
        self._imports |= {"import pickle", "from pathlib import Path"}

        def write(folder: Path) -> Path:
            (path := folder / f"{name}-{digest(np.frombuffer(content, np.uint8))}.pickle").write_bytes(content)
            return path

        return _Stored(name, write, lambda path: f"pickle.loads(Path({path!r}).read_bytes())")


def free_name(wanted: str, taken: Iterable[str]) -> str:
    """A name for code that is like `wanted`, and is neither taken nor one that the code uses itself."""
    stem = wanted if wanted.isidentifier() and not keyword.iskeyword(wanted) else "vector"
    name, number, used = stem, 1, {*taken, *_OWN_NAMES}
    while name in used:
        number += 1
        name = f"{stem}_{number}"
    return name


class _SmallFile(io.BytesIO):
    def write(self, content: Any) -> int:
        if self.tell() + memoryview(content).nbytes > SMALL:
            raise ValueError(f"it takes over {SMALL // 10**6} MB")
        return super().write(content)


def _left_out(name: str, why: str, own_name: str | None = None) -> str:
    comment = f"# In a new kernel, define {name} first: {' '.join(why.split())}."
    return comment if own_name in (None, name) else f"{comment}\n{name} = {own_name}"


def _loading(model: Any, has_changed: bool) -> str | _Stored:
    """A call for the model's checkpoint or, if it has other weights than that, a copy of the model."""
    source, offloading = model.name_or_path, getattr(model, "offloading", None)
    dtype, device = str(model.dtype).removeprefix("torch."), str(model.device)
    options: dict[str, Any] = {} if (dtype, device) == ("float32", "cpu") else {"dtype": dtype, "device": device}
    if offloading is not None:
        if offloading.approximate or not source:
            return _left_out("model", "it is offloaded, and is not just a checkpoint", name_in_notebook(model))
        options |= {"device": device, "memory": offloading.budget}
    if source and (offloading is not None or not (has_changed or edits_of_weights(model))):
        source = str(Path(source).absolute()) if Path(source).is_dir() else source
        return f"model = {Call('load', source, revision=getattr(model, 'revision', None), **options)}"
    before = model_digest(model)

    def write(folder: Path) -> Path:
        if model_digest(model) != before:
            raise _ChangedError
        contents = list(model.parameters()), model.config.to_json_string(), model.tokenizer.chat_template
        if not (path := folder / f"model-{digest(contents)}").exists():
            # It is written elsewhere first, so that no half of a model is found later.
            with tempfile.TemporaryDirectory(dir=folder) as scratch, without_bars():
                for part in (model, model.tokenizer):
                    part.save_pretrained(Path(scratch, "model"))
                Path(scratch, "model").rename(path)
        return path

    is_small = sum(weight.nbytes for weight in model.parameters()) <= SMALL
    return _Stored("model", write, lambda path: repr(Call("load", path, **options)), is_small, name_in_notebook(model))


def _has_a_format(module: Any) -> bool:
    """Whether `Features.save` can write it, as it can our own dictionaries and those of SAELens."""
    return type(module).__module__.startswith("workbench.") or hasattr(module, "save_model")


def _dictionary(name: str, features: Any) -> _Stored:
    before = digest(features)

    def write(folder: Path) -> Path:
        if digest(features) != before:
            raise _ChangedError
        features.save(path := folder / f"{name}-{before}-{features.digest[:10]}")
        return path

    is_small = sum(weight.nbytes for weight in features.module.parameters()) <= SMALL
    return _Stored(name, write, lambda path: repr(Call("load_features", path)), is_small, name_in_notebook(features))


def _import_of(name: str, value: Any) -> str | None:
    if inspect.ismodule(value):
        return f"import {value.__name__}" + f" as {name}" * (name != value.__name__)
    if inspect.isroutine(value) or inspect.isclass(value):
        module, own = getattr(value, "__module__", None) or "__main__", getattr(value, "__name__", "")
        if module != "__main__" and getattr(sys.modules.get(module), own, None) is value:
            return f"from {module} import {own}" + f" as {name}" * (name != own)
    return None


def _is_literal(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        items = [*value, *value.values()] if isinstance(value, dict) else value
        is_flat = len(items) <= _LONGEST_LITERAL and not any(isinstance(item, list | tuple | dict) for item in items)
        return is_flat and all(map(_is_literal, items))
    return type(value) in (type(None), bool, int, str) or (type(value) is float and math.isfinite(value))


def _source_of(name: str, value: Any) -> tuple[str, dict[str, Any]]:
    """The `def` that makes this function under this name, and the variables that it needs. Empty if there is none."""
    if is_notebook_function(value) and value.__name__ == name and not value.__closure__:
        with contextlib.suppress(OSError, SyntaxError):
            source = inspect.getsource(value).rstrip()
            made: Any = ast.parse(source := textwrap.dedent(source)).body[0]
            defaults = filter(None, [*made.args.defaults, *made.args.kw_defaults])
            if not made.decorator_list and all(isinstance(each, ast.Constant) for each in defaults):
                annotated = (each for part in filter(None, (made.args, made.returns)) for each in ast.walk(part))
                names = {each.id for each in annotated if isinstance(each, ast.Name)} & value.__globals__.keys()
                return source, {other: value.__globals__[other] for other in sorted(names)} | globals_read(value)
    return "", {}
