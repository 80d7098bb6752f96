"""What the tabs that read a file share: picking or uploading it, the options that it needs, and its preview.

The preview has its own thread, so choosing another file neither stops the model's work nor disables a button.
"""

import contextlib
import itertools
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import ipywidgets
import pandas as pd

from .background import Worker
from .calls import Call
from .inputs import file_version
from .options import READING, Options
from .parts import PlainText, field, row, sendable
from .preparing import Reading, Step, first_rows, piped, renamed, shortened
from .prompt_table import PromptTable
from .tab import Bench, Tab
from .upload import FOLDER, Upload
from .viewer import Viewer

_SUFFIXES = (".txt", ".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".pq")
_MOST_FILES = 200
_NAMED_SAMPLE = re.compile(r"\b(?:[Ss]ample|Prompt|pair) (\d+)")


class FileTab(Tab):
    """A subclass gives `show_tables`, and lays out `file_row`, `options` and `table`.

    `unit` is what a row of the file is, and `options` names the controls that the tab needs besides those for reading.
    """

    def __init__(self, bench: Bench, verb: str, viewer: Viewer, unit: str, options: Sequence[str]) -> None:
        super().__init__(bench, verb, viewer)
        self.previewed: pd.DataFrame | None = None  # the whole file that the controls name, once it is read
        self._unit, self._wanted, self._previewer = unit, "", Worker(self.errors)
        self.path = field(ipywidgets.Combobox(continuous_update=False), 320)
        self.upload = Upload(self.errors, self._uploading, self._uploaded)
        self.first = field(ipywidgets.BoundedIntText(0, max=10**9), 110)
        self.options = Options(self.errors, [*READING, "rename", "max_length", *options], self._options_changed)
        self.file_status = PlainText(style="wb-status", role="status")
        self.file_row = row(self.path, self.upload, self.first, self.options.switch, self.file_status)
        self.table = PromptTable(self.errors, lambda number: self.viewer.prefer(sample=number))
        self.path.observe(self._path_changed, "value")
        self.layout.observe(lambda _: self.list_files(), "display")
        self.watch(self.first)

    def show_tables(self) -> None:
        raise NotImplementedError

    def check(self, table: pd.DataFrame) -> None:
        """Raise if the file, which is on show by now, cannot be used as it is."""

    def prompt_text(self) -> str:
        first = None if (table := self.previewed) is None or table.empty else table["text"].iloc[0]
        return first if isinstance(first, str) else ""

    def list_files(self) -> None:
        found = itertools.chain(Path().glob("*"), FOLDER.glob("*"), Path("data").glob("*"))
        names = (sendable(str(path)) for path in found if path.suffix.lower() in _SUFFIXES)
        self.path.options = sorted(itertools.islice(names, _MOST_FILES))

    def file_settings(self) -> dict[str, Any]:
        options = {name: value for name, value in self.options.values.items() if name != "existing"}
        return {"file": self.path.value.strip(), "first": self.first.value, **options}

    def reading(self, *steps: Step | None) -> Reading:
        """As the controls have it, with these steps after those that both tabs take."""
        if not (path := self.path.value.strip()):
            raise ValueError("There is no file yet. Pick one, type its path, or upload one.")
        call = Call("read_prompts", path, **self.options.keywords(*READING))
        own = first_rows(self.first.value), renamed(self.options.keywords("rename").get("rename"))
        return Reading(f"{self._unit}s", call, [*own, *steps])

    def shortening(self, *columns: str) -> Step | None:
        """For calls that, unlike `capture`, have no keyword to cut prompts."""
        count = self.options.values.get("max_length")
        return piped(shortened, self.bench.model, count, list(columns)) if count else None

    def read(self, reading: Reading) -> pd.DataFrame:
        """The whole file, read again as part of the model's work."""
        self._previewer.wait()
        self.errors.clear()
        return self._load(reading.call)

    def is_on_show(self, reading: Reading) -> bool:
        return repr(reading.call) == self._wanted

    def preview(self, again: bool = True) -> None:
        with self.errors.catching():
            call = self.reading().call if self.path.value.strip() else None
            known = self.previewed if not again and repr(call) == self._wanted else None
            self._wanted, self.previewed = repr(call), known
            self._previewer.stop()
            self._previewer.submit(partial(self._preview, call, known))

    def submit(self, work: Callable[[], object]) -> None:
        def explained() -> None:
            with self._explaining():
                work()

        super().submit(explained)

    def wait(self) -> Any:
        self.worker.wait()
        self._previewer.wait()
        return super().wait()

    def close(self) -> None:
        if hasattr(self, "_previewer"):
            self._previewer.close()
        super().close()
        self.previewed = None

    def _code(self, folder: Path, with_large: bool) -> str:
        """Saved code reads a copy of the file, since the user's own may change or move."""
        code, request = super()._code(folder, with_large), self._request
        if not code or request is None or not (path := request.settings.get("file")):
            return code
        if file_version(path) != request.file_version:
            return f"# The file {path!r} has changed since this result was made.\n{code}"
        if not with_large:
            return code
        copy = folder.absolute() / f"file-{request.file_version}" / Path(path).name
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(Path(path).expanduser(), copy)
        return re.sub(rf"(?<=wb\.read_prompts\()\s*{re.escape(repr(path))}", lambda _: repr(str(copy)), code)

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        """Show the controls and the page of the table that an error from the block is about."""
        try:
            with self.options.offering():
                yield
        except Exception as error:
            if named := _NAMED_SAMPLE.search(str(error)):
                self.table.turn_to(int(named[1]))
            raise

    def _preview(self, call: Call | None, known: pd.DataFrame | None) -> None:
        with self._explaining():
            try:
                if known is None:
                    self.file_status.text = ""
                self.show_tables()
                if call is not None:
                    self.check(self._load(call) if known is None else known)
            finally:
                self._previewer.check()  # an error is dropped once the controls name another file

    def _load(self, call: Call) -> pd.DataFrame:
        table = None
        self._describe(call, None, "Reading the file…")
        try:
            table = call.run()
        finally:
            self._describe(call, table, "" if table is None else counted(len(table), self._unit))
        return table

    def _describe(self, call: Call, table: pd.DataFrame | None, status: str) -> None:
        if repr(call) == self._wanted:
            self.previewed, self.file_status.text = table, status
            if table is not None:
                self.options.suggest(list(table.columns[1:]))
            self.show_tables()
            self.on_controls()

    def _path_changed(self, _: object) -> None:
        self.options.reset()
        self.compare()
        self.preview()

    def _options_changed(self) -> None:
        self.compare()
        self.preview(again=False)

    def _uploading(self, done: float) -> None:
        self.file_status.text = f"Uploading… {done:.0%}"

    def _uploaded(self, path: Path) -> None:
        self.list_files()
        if self.path.value == str(path):
            self.preview()
        self.path.value = str(path)


def counted(count: int, unit: str) -> str:
    return f"{count:,} {unit}{'s' * (count != 1)}"
