"""A run's artifacts: each version is a file or a store of its own, and counts once the index has its line."""

import io
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import xarray as xr

from ..store import StoreError, open_store
from ..store.checksums import checksum, encode_line
from ..store.errors import unknown_name
from ..store.journal import Bookmark, commit_line, intact_lines, read_lines
from ..store.manifest import is_blank, write_atomically
from ..store.reader import check_store
from ..store.single import Contents, write_single
from .memmap import open_memmap
from .naming import slug
from .record import Record, now
from .values import labelled

ARTIFACTS = "artifacts"
_INDEX = "index.jsonl"
_VALUES = "values"  # the variable that holds a saved DataArray


@dataclass(frozen=True)
class Artifact:
    name: str
    version: int
    kind: str  # array, dataset, figure, memmap or store
    file: str
    time: str
    checksums: dict[str, str] = field(default_factory=dict)  # of a figure's pictures; other files hold their own


@dataclass(frozen=True)
class SavedFigure:
    """A figure as pictures. A notebook shows it."""

    png: bytes
    svg: str

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        return self.png, {"width": int.from_bytes(self.png[16:20]) // 2}  # it is saved at twice its resolution

    def __repr__(self) -> str:
        return "<saved figure, with .png and .svg>"


class Artifacts:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._read: tuple[list[Artifact], Bookmark] = [], Bookmark()  # the index so far

    def _listed(self) -> list[Artifact]:
        index, (listed, mark) = self.folder / _INDEX, self._read
        if not index.exists():
            return []
        lines, mark = read_lines(index, mark)
        try:
            listed = listed[: mark.lines - len(lines)] + [Artifact(**line) for line in lines]
        except TypeError as error:  # in format 1, no checksum shows it
            raise StoreError(
                f"The file {index} has a damaged line. Restore it from a copy, or delete that line."
            ) from error
        self._read = listed, mark
        return listed

    def all(self) -> list[Artifact]:
        return list(filter(self._exists, self._listed()))

    def intact(self) -> list[Artifact]:
        """Those whose lines in the index can be read."""
        with suppress(StoreError):
            return self.all()
        found = []
        for line in intact_lines(self.folder / _INDEX):
            with suppress(TypeError):
                found.append(Artifact(**line))
        return list(filter(self._exists, found))

    def _exists(self, artifact: Artifact) -> bool:
        """A store may have been given a path and never written. One that was written and is gone still counts."""
        if artifact.kind != "store" or self.path(artifact).exists():
            return True
        return artifact.file in Record.read(self.folder.parent).stores

    def check(self, artifact: Artifact) -> None:
        """Raise if its files are missing or cut short. No values are read."""
        path = self.path(artifact)
        for file in (path, path.with_suffix(".svg")) if artifact.kind == "figure" else (path,):
            if not file.exists():
                raise StoreError(
                    f"{file} is missing. Restore it from a copy, or delete its line in {_INDEX} beside it."
                )
        if artifact.kind == "store" and not is_blank(path):
            check_store(path)
        elif artifact.kind not in ("store", "figure"):
            Contents.read(path)

    def versions(self, name: str) -> list[Artifact]:
        return [each for each in self._listed() if each.name == name and self._exists(each)]

    def path(self, artifact: Artifact) -> Path:
        return self.folder / Path(artifact.file).name

    def planned(self, name: str, kind: str) -> Artifact:
        if not isinstance(name, str):
            raise TypeError(f"An artifact's name is text, not {name!r}.")
        self.folder.mkdir(exist_ok=True)
        listed = self._listed()
        version = 1 + max((each.version for each in listed if each.name == name), default=-1)
        suffix = {"figure": ".png", "store": ""}.get(kind, ".h5")
        return Artifact(name, version, kind, f"{len(listed):04d}-{slug(name)}-v{version}{suffix}", now())

    def commit(self, artifact: Artifact) -> None:
        commit_line(self.folder / _INDEX, encode_line(asdict(artifact)))

    def save(self, name: str, value: Any) -> Artifact:
        if hasattr(value, "savefig"):
            artifact = self.planned(name, "figure")
            checksums = {}
            for kind in ("svg", "png"):
                value.savefig(picture := io.BytesIO(), format=kind, dpi=2 * value.dpi)
                write_atomically(self.path(artifact).with_suffix(f".{kind}"), [(0, picture.getbuffer())])
                checksums[kind] = checksum(picture.getbuffer())
            artifact = replace(artifact, checksums=checksums)
        else:
            kind, dataset = _as_dataset(name, value)
            artifact = self.planned(name, kind)
            try:
                write_single(self.path(artifact), dataset)
            except (TypeError, ValueError) as error:
                raise type(error)(f"Cannot save {name!r}: {error}") from None
        self.commit(artifact)
        return artifact

    def load(self, name: str, version: int | None) -> Any:
        # A damaged line of the index may be that of the latest version, but it is not that of one that is found.
        named = [] if version is None else [x for x in self.intact() if (x.name, x.version) == (name, version)]
        versions = {each.version: each for each in named or self.versions(name)}
        if not versions:
            raise unknown_name("artifact", name, dict.fromkeys(each.name for each in self.all()), "The run has")
        if version is not None and version not in versions:
            raise KeyError(f"There is no version {version} of {name!r}. It has: {', '.join(map(str, versions))}.")
        artifact = versions[max(versions) if version is None else version]
        path = self.path(artifact)
        if artifact.kind == "store":
            return open_store(path)
        if artifact.kind == "memmap":
            return open_memmap(path).rename(name)
        if artifact.kind == "figure":
            return SavedFigure(self._picture(artifact, "png"), self._picture(artifact, "svg").decode())
        dataset = Contents.read(path).dataset()
        if artifact.kind == "dataset":
            return dataset
        return next(iter(dataset.data_vars.values())).rename(dataset.attrs["array_name"])

    def _picture(self, artifact: Artifact, kind: str) -> bytes:
        content = (file := self.path(artifact).with_suffix(f".{kind}")).read_bytes()
        is_cut = kind == "png" and not content.endswith(b"IEND\xaeB`\x82")  # format 1 has no checksum to show that
        if is_cut or artifact.checksums.get(kind) not in (None, checksum(content)):
            raise StoreError(f"The file {file} is damaged. Restore it from a copy.")
        return content


def _as_dataset(name: str, value: Any) -> tuple[str, xr.Dataset]:
    if hasattr(value, "to_xarray"):  # a Generation, or one of pandas' tables
        value = value.to_xarray()
    if isinstance(value, xr.Dataset):
        return "dataset", value
    if not isinstance(value, xr.DataArray):
        found = labelled(name, value)
        value = xr.DataArray(xr.Variable(found.dims, found.values, fastpath=True), name=name)
    key = _VALUES
    while key in value.coords or key in value.dims:
        key += "_"
    return "array", value.to_dataset(name=key).assign_attrs(array_name=value.name)
