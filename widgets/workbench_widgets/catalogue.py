"""The runs and stores under a root, with their settings and their state. Nothing here reads an array's values."""

import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import workbench as wb

_OWN = ("name", "kind", "status")


@dataclass(frozen=True)
class Item:
    kind: str  # run or store
    label: str
    path: str
    status: str
    error: str | None = None
    started: str = ""
    config: dict[str, Any] = field(default_factory=dict)
    results: dict[str, Any] = field(default_factory=dict)  # the last step, and the last value of each series

    @cached_property
    def values(self) -> dict[str, Any]:
        """All that is known of it, with `config.` before each setting and `last.` before each result."""
        own = dict(zip(_OWN, (self.label, self.kind, self.status), strict=True))
        return (
            own | {f"config.{k}": x for k, x in self.config.items()} | {f"last.{k}": x for k, x in self.results.items()}
        )

    def now(self) -> Item:
        """As it stands now."""
        if self.kind == "run":
            found = [_run(Path(self.path))] if Path(self.path).exists() else []
        else:
            found = [replace(store, label=self.label) for store in _stores(self.path) if store.path == self.path]
        return found[0] if found else replace(self, status="deleted", error=f"{self.label} has been deleted.")


def items_under(root: str | os.PathLike[str]) -> list[Item]:
    """The newest runs first, then the stores."""
    return [*sorted(map(_run, wb.find_runs(root)), key=lambda run: run.started)[::-1], *_stores(root)]


def _run(path: Path) -> Item:
    """Read without `list_runs`, whose table cannot tell a None from a setting that a run lacks."""
    item = Item("run", f"{path.parent.name}/{path.name}", str(path), "damaged")
    try:
        run = wb.open_run(path)
        item = replace(item, started=run.started, config=run.settings, error="\n".join(run.damage) or None)
        info = run.info
    except OSError as error:
        return replace(item, error=str(error))
    results = {} if info["step"] is None else {"step": info["step"]}
    item = replace(item, results=results | info["last"])
    return item if item.error else replace(item, status=info["status"], error=info["error"])


def _stores(root: str | os.PathLike[str]) -> list[Item]:
    found = []
    for row in wb.list_stores(root).to_dict("records"):
        own = {str(key): value for key, value in row.items() if value == value}  # the table has NaN for what it lacks
        label, path, status, error = (own.pop(key, None) for key in ("name", "path", "status", "error"))
        found.append(Item("store", label, path, status, error, config=own))
    return found
