"""The Dashboard panel: charts that follow live runs. It reads their files, so they may be in any process."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from threading import Event
from typing import Any

import ipywidgets
import pandas as pd

import workbench as wb

from . import drawing
from .background import Worker
from .charts import Followed, Look, chart
from .markup import Markup, Node, node
from .parts import ErrorBox, Part, PlainText, Title, field, offer, row, section, set_visible

_MOST_RUNS, _MOST_CHARTS, _MOST_LISTED = 6, 8, 30  # shown without being asked for
_SECONDS = 1.4  # between looks
_FILE = "dashboard.json"


class Dashboard(Part):
    """Follow `runs`: a root, where new runs appear by themselves, a Run, or a list of them.

    `charts` names the series to show; by default the first eight that appear. Save keeps the choice in `file`, by
    default dashboard.json in the root, and a dashboard starts with what that holds.
    """

    def __init__(
        self, runs: Any = "runs", charts: str | Iterable[str] | None = None, file: str | os.PathLike[str] | None = None
    ) -> None:
        super().__init__()
        is_root = isinstance(runs, str | os.PathLike)
        paths = [] if is_root else wb.find_runs(runs)
        self._runs: Any = Path(runs).expanduser().absolute() if is_root else paths
        root = Path(runs).expanduser() if is_root else paths[0].parents[1] if paths else Path()
        self.file = Path(file or root / _FILE).absolute()
        saved = self._saved()
        wanted = saved.get("charts") if charts is None else [charts] if isinstance(charts, str) else charts
        self.charts: list[str] | None = None if wanted is None else list(wanted)
        self.log_scale: set[str] = set(saved.get("log", ()))
        self._followed: dict[Path, Followed] = {}
        self._switched: dict[str, bool] = {}
        self._wake, self._views, self._is_watched = Event(), 0, True

        self.errors = ErrorBox()
        self._worker = Worker(self.errors)
        self.smoothing = ipywidgets.FloatSlider(saved.get("smoothing", 0), max=0.99, step=0.01, description="Smoothing")
        self.layer = ipywidgets.IntSlider(saved.get("layer", 0), max=1000, description="Layer")
        self.add = ipywidgets.Dropdown(description="Add a chart")
        self.add.observe(self._add_chart, "value")
        for slider in (self.smoothing, self.layer):
            slider.add_class("wb-slider").observe(lambda _: self._wake.set(), "value")
        save = ipywidgets.Button(description="Save", tooltip="Keep this choice of charts for next time")
        save.on_click(self._press_save)
        self._note = PlainText(style="wb-status", role="status")
        self.legend = Markup(self.errors, run=self._switch_run)
        self.view = Markup(self.errors, chart=self.switch_chart, log=self._switch_log, viewed=self._count_views)
        self.children = [
            Title("Dashboard", str(runs) if is_root else f"{len(paths)} run{'s' * (len(paths) != 1)}"),
            section(self.legend, row(field(self.add, 190), self.smoothing, self.layer, save, self._note), self.errors),
            section(self.view),
        ]
        self.add_class("wb-panel")
        self._worker.submit(self._follow)

    def switch_chart(self, name: str) -> None:
        """Add a chart, or remove it."""
        shown = self._shown_charts(self._shown_runs())
        self.charts = [each for each in shown if each != name] if name in shown else [*shown, name]
        self._wake.set()

    def save(self) -> None:
        """Keep the choice of charts, their scales, the smoothing and the layer in `file`."""
        choice = {"charts": self._shown_charts(self._shown_runs()) or self.charts, "log": sorted(self.log_scale)}
        choice |= {"smoothing": self.smoothing.value, "layer": self.layer.value}
        self.file.parent.mkdir(parents=True, exist_ok=True)
        temporary = self.file.with_name(f"{self.file.name}.tmp")
        temporary.write_text(json.dumps(choice, indent=2))
        temporary.replace(self.file)

    def close(self) -> None:
        if hasattr(self, "_worker"):
            self._is_watched = False
            self._wake.set()
            self._worker.close()
            self._followed = {}
        super().close()

    def _saved(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self.file.read_bytes())) if self.file.exists() else {}
        except (ValueError, TypeError) as error:
            raise ValueError(f"{self.file} is no saved dashboard ({error}). Delete it, or pass file=.") from None

    def _press_save(self, _: object) -> None:
        with self.errors.catching():
            self.save()
            self._note.text = f"Saved in {self.file.name}"

    def _add_chart(self, change: Any) -> None:
        if change.new is not None and not self._worker.is_current:
            self.switch_chart(change.new)

    def _switch_log(self, name: str) -> None:
        self.log_scale = self.log_scale ^ {name}
        self._wake.set()

    def _switch_run(self, path: str, is_on: bool) -> None:
        self._switched[path] = is_on
        self._wake.set()

    def _count_views(self, change: int) -> None:
        """A dashboard whose output was cleared, as when its cell is run again, stops until it is shown again."""
        self._views = max(0, self._views + change)
        self._is_watched = self._views > 0
        if self._is_watched:
            self._worker.submit(self._follow)

    def _shown_runs(self) -> list[Followed]:
        runs = list(self._followed.values())
        newest = runs if isinstance(self._runs, list) else runs[-_MOST_RUNS:]
        return [run for run in runs if self._switched.get(str(run.path), run in newest or run.was_running)]

    def _shown_charts(self, runs: list[Followed]) -> list[str]:
        kinds = {name: kind for run in runs for name, kind in run.series.items()}
        kinds = {name: kind for name, kind in kinds.items() if not name.startswith("non_finite/")}  # the legend has it
        plain_first = sorted(kinds, key=lambda name: (kinds[name] != "number", "/" in name and kinds[name] == "array"))
        return plain_first[:_MOST_CHARTS] if self.charts is None else self.charts

    def _follow(self) -> None:
        is_stale, failure = True, None
        while self._is_watched:
            self._wake.clear()
            before = self.errors.error
            with self.errors.catching(clear=False):
                if self._look() or is_stale:
                    self._draw()
                    if failure is not None and self.errors.error is failure:  # it has passed
                        self.errors.clear()
            failure = failure if self.errors.error is before else self.errors.error
            is_stale = self._wake.wait(_SECONDS)

    def _look(self) -> bool:
        paths = wb.find_runs(self._runs) if isinstance(self._runs, Path) else self._runs
        new = [path for path in paths if path not in self._followed]
        if isinstance(self._runs, Path):
            new.sort(key=lambda path: path.stat().st_mtime)
        present = set(paths)
        known = {path: run for path, run in self._followed.items() if path in present}
        has_changed = bool(new) or len(known) < len(self._followed)
        self._followed = known | {path: Followed(path) for path in new}
        return any([has_changed, *(run.look() for run in self._shown_runs())])

    def _draw(self) -> None:
        runs, every = self._shown_runs(), list(self._followed.values())
        names, labels = self._shown_charts(runs), _labels(runs)
        histories = [run.arrays(names) for run in runs]
        charts = []
        for name in names:
            arrays = [(i, labels[i], own[name]) for i, own in enumerate(histories) if name in own]
            charts.append(chart(name, arrays, Look(self.smoothing.value, name in self.log_scale, self.layer.value)))
        waiting = "Waiting for a run to start." if not every else "Waiting for something to be logged."
        hint = "Add a chart above." if self.charts == [] else waiting
        self.view.show(node("div.wb-charts", *charts) if charts else node("div.wb-muted", hint))
        listed = [run for run in every if run in runs or run in every[-_MOST_LISTED:]]
        chips = (_chip(run, runs.index(run) if run in runs else None, labels) for run in listed)
        self.legend.show(node("div.wb-wrap.wb-runs.wb-scroll", *chips))
        others = sorted({name for run in runs for name in run.series} - set(names))
        offer(self.add, [("", None), *((name, name) for name in others)], None)
        layers = max((array.sizes.get("layer", 0) for own in histories for array in own.values()), default=0)
        self.layer.max = layers - 1 if layers else self.layer.max
        set_visible(self.layer, layers > 1)


def _labels(runs: list[Followed]) -> list[str]:
    """By the settings in which they differ, where those tell them apart."""
    rows: list[dict[Any, Any]] = [
        pd.json_normalize(run.config).to_dict("records")[0] if run.config else {} for run in runs
    ]
    keys = [
        key for key in dict.fromkeys(k for row in rows for k in row) if len({str(row.get(key)) for row in rows}) > 1
    ]
    labels = [", ".join(f"{key}={row.get(key)}"[:40] for key in keys[:3]) for row in rows]
    return labels if keys and len(set(labels)) == len(runs) else [run.label for run in runs]


def _chip(run: Followed, number: int | None, labels: list[str]) -> Node:
    action = ["run", str(run.path), number is None]
    switch = node("input", type="checkbox", checked=number is not None, action=action, aria_label=run.label)
    if number is None:
        return node("span.wb-hook.wb-off", switch, run.label)
    word = "damaged" if run.error else run.status
    status = node(f"span.wb-{word}", word)
    mark, place = None, ""
    if found := run.non_finite:
        mark = node("span.wb-failed", f"not finite at step {found['step']}")
        place = f"First in the {found['where']}" + ("" if found["layer"] is None else f" of layer {found['layer']}")
    swatch, tip = drawing.swatch(drawing.line_style("", number)), "\n".join(filter(None, [run.label, run.error, place]))
    return node("span.wb-hook", switch, swatch, labels[number], status, mark, tip=tip)
