"""A button that brings a file from the browser's machine into a folder. ipywidgets' own fails silently past 10 MB."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

import anywidget

from .parts import STATIC, ErrorBox

FOLDER = Path("uploads")
_MOST_BYTES = 200_000_000


class Upload(anywidget.AnyWidget):
    """The browser names a file, and is asked for one piece after another."""

    _esm = (STATIC / "upload.js").read_text(encoding="utf-8")

    def __init__(self, errors: ErrorBox, on_progress: Callable[[float], None], on_file: Callable[[Path], None]) -> None:
        super().__init__()
        self._errors, self._on_progress, self._on_file = errors, on_progress, on_file
        self._name, self._size, self._content = "", 0, bytearray()
        self.on_msg(lambda _, message, buffers: self.receive(message, *buffers))

    def receive(self, message: dict[str, Any], piece: bytes = b"") -> None:
        wanted = None
        with self._errors.catching():
            if "name" in message:
                self._begin(message["name"], message["size"])
            elif message["start"] == len(self._content):  # else it is left from a file that another has replaced
                self._content += piece
            if len(self._content) < self._size:
                wanted = len(self._content)
                self._on_progress(wanted / self._size)
            else:
                content, self._content = self._content, bytearray()
                self._on_file(_keep(self._name, content))
        self.send({"next": wanted})

    def _begin(self, name: str, size: int) -> None:
        if size > _MOST_BYTES:
            raise ValueError(
                f"{name} has {size / 1e6:,.0f} MB, and the panel uploads up to {_MOST_BYTES / 1e6:,.0f} MB. "
                "Bring it in with JupyterLab's file browser, and type its path here."
            )
        self._name, self._size, self._content = name, size, bytearray()


def numbered(path: Path, suffix: str) -> Iterator[Path]:
    """The path, and then the same with -2, -3 and so on before its `suffix`."""
    yield path
    yield from (path.with_name(f"{path.name.removesuffix(suffix)}-{number}{suffix}") for number in itertools.count(2))


def _keep(name: str, content: bytearray) -> Path:
    """Under its own name, or a numbered one if another file has that."""
    FOLDER.mkdir(exist_ok=True)
    own = FOLDER / PureWindowsPath(name).name
    names = numbered(own, own.suffix)
    path = next(path for path in names if not path.exists() or (path.is_file() and path.read_bytes() == content))
    if not path.exists():
        with path.open("xb") as file:
            file.write(content)
    return path
