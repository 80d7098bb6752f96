"""The Dashboard panel: charts that follow live runs. It reads their files, so they may be in any process."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from threading import Event
from typing import Any

import ipywidgets

import workbench as wb

from . import drawing
from .background import Worker
from .charts import Look, Styles, chart, has_one_layer_on_show, histories_of, layers_of, styles_of
from .followed import Followed, Following
from .markup import Markup, Node, button, node
from .parts import ErrorBox, Part, PlainText, Title, field, offer, row, section, set_visible

_MOST_RUNS, _MOST_CHARTS, _MOST_LISTED = 6, 8, 30  # shown without being asked for
_FILE = "dashboard.json"


class Dashboard(Part):
    """A panel with live charts of what runs log, in this process or any other. See docs/dashboards.md.

    Parameters
    ----------
    runs
        A root, where new runs appear by themselves, a Run, or a list of them.
    charts
        The series to start with; by default the first eight that appear. A choice that was saved from a dashboard
        with the same `charts` takes their place.
    file
        Where Save keeps the choice, and where a new dashboard finds it. By default it is dashboard.json in the root.
    interval
        The seconds between two looks at the runs' files.

    Examples
    --------
    >>> from workbench_widgets import Dashboard
    >>> dashboard = Dashboard("runs", charts=["loss"])  # in the cell that trains, show it with display(dashboard)
    >>> with wb.Run({"lr": 0.1}) as run:
    ...     run.log(0, loss=0.5)
    >>> dashboard.close()
    """

    def __init__(
        self,
        runs: Any = "runs",
        charts: str | Iterable[str] | None = None,
        file: str | os.PathLike[str] | None = None,
        interval: float = 1.4,
    ) -> None:
        super().__init__()
        if not interval > 0:
            raise ValueError(f"interval is a positive number of seconds, not {interval!r}.")
        self._interval = interval
        is_root = isinstance(runs, str | os.PathLike)
        paths = [] if is_root else wb.find_runs(runs)
        root = Path(runs).expanduser().absolute() if is_root else paths[0].parents[1] if paths else Path()
        self._following = Following(root if is_root else paths)
        self.file = Path(file or root / _FILE).expanduser().absolute()
        self._saved = saved = self._read_saved()
        self._given = None if charts is None else [charts] if isinstance(charts, str) else list(charts)
        self.charts: list[str] | None = saved.get("charts", self._given)
        if self._given not in (None, saved.get("given")):
            self.charts = self._given
        self.log_scale: set[str] = set(saved.get("log", ()))
        self._switched: dict[str, bool] = saved.get("runs", {})
        self._wanted_layer, self._drawn = saved.get("layer", 0), list[str]()
        self._wake, self._views, self._is_watched, self._lists_all = Event(), 0, True, False

        self.errors = ErrorBox()
        self._worker = Worker(self.errors)
        self.smoothing = ipywidgets.FloatSlider(saved.get("smoothing", 0), max=0.99, step=0.01, description="Smoothing")
        self.smoothing.add_class("wb-slider").observe(lambda _: self._changed(), "value")
        self.layer = ipywidgets.SelectionSlider(options=[self._wanted_layer], description="Layer")
        self.layer.add_class("wb-slider").observe(self._choose_layer, "value")
        set_visible(self.layer, False)
        self.add = ipywidgets.Dropdown(description="Add a chart")
        self.add.observe(self._add_chart, "value")
        save = ipywidgets.Button(description="Save", tooltip="Keep this choice of runs and charts for next time")
        save.on_click(self._press_save)
        self.restore = ipywidgets.Button(description="Show the saved charts")
        self.restore.on_click(lambda _: self._show_charts(self._saved["charts"]))
        self.note = PlainText(style="wb-status", role="status")
        self.legend = Markup(self.errors, run=self._switch_run, all=self._list_all)
        self.view = Markup(self.errors, remove=self._remove_chart, log=self._switch_log, viewed=self._count_views)
        controls = row(field(self.add, 190), self.smoothing, self.layer, save, self.restore, self.note)
        self.children = [
            Title("Dashboard", str(runs) if is_root else f"{len(paths)} run{'s' * (len(paths) != 1)}"),
            section(self.legend, controls, self.errors),
            section(self.view),
        ]
        self.add_class("wb-panel")
        self._changed()
        self._worker.submit(self._follow)

    def save(self) -> None:
        """Keep the ticks, the choice of charts, their scales, the smoothing and the layer in `file`."""
        self.charts = self._shown_charts or self.charts
        choice = self._choice | {"given": self._given}
        self.file.parent.mkdir(parents=True, exist_ok=True)
        temporary = self.file.with_name(f"{self.file.name}.tmp")
        temporary.write_text(json.dumps(choice, indent=2))
        temporary.replace(self.file)
        self._saved = choice
        self._changed()

    def close(self) -> None:
        """Stop following the runs, and free the widgets."""
        if hasattr(self, "_worker"):
            self._is_watched = False
            self._wake.set()
            self._worker.close()
            self._following = Following([])
        super().close()

    @property
    def _choice(self) -> dict[str, Any]:
        choice = {"charts": self.charts, "log": sorted(self.log_scale), "runs": self._switched}
        return choice | {"smoothing": self.smoothing.value, "layer": self._wanted_layer}

    @property
    def _shown_charts(self) -> list[str]:
        return self._drawn if self.charts is None else self.charts

    def _read_saved(self) -> dict[str, Any]:
        try:
            return {"runs": {}} | dict(json.loads(self.file.read_bytes())) if self.file.exists() else {}
        except (ValueError, TypeError) as error:
            raise ValueError(f"{self.file} is no saved dashboard ({error}). Delete it, or pass file=.") from None

    def _changed(self) -> None:
        """Say how the choice stands to the saved one, and draw it."""
        is_saved = all(self._saved.get(key) == value for key, value in self._choice.items())
        self.note.text = "" if not self._saved else f"Saved in {self.file.name}" if is_saved else "Changes not saved"
        set_visible(self.restore, self._saved.get("charts") not in (None, self.charts))
        self._wake.set()

    def _press_save(self, _: object) -> None:
        with self.errors.catching():
            self.save()

    def _show_charts(self, names: Iterable[str]) -> None:
        self.charts = list(dict.fromkeys(names))
        self._changed()

    def _add_chart(self, change: Any) -> None:
        if change.new is not None and not self._worker.is_current:
            self._show_charts([*self._shown_charts, change.new])

    def _remove_chart(self, name: str) -> None:
        self._show_charts(each for each in self._shown_charts if each != name)

    def _choose_layer(self, change: Any) -> None:
        if not self._worker.is_current:
            self._wanted_layer = change.new
            self._changed()

    def _switch_log(self, name: str) -> None:
        self.log_scale = self.log_scale ^ {name}
        self._changed()

    def _switch_run(self, key: str, is_on: bool) -> None:
        self._switched = self._switched | {key: is_on}
        self._changed()

    def _list_all(self, lists_all: bool) -> None:
        self._lists_all = lists_all
        self._wake.set()

    def _count_views(self, change: int) -> None:
        """A dashboard whose output was cleared, as when its cell is run again, stops until it is shown again."""
        self._views = max(0, self._views + change)
        self._is_watched = self._views > 0
        if self._is_watched:
            self._worker.submit(self._follow)

    def _key(self, run: Followed) -> str:
        """What a tick is saved under. In a root it still holds when the root is moved."""
        return run.label if isinstance(self._following.source, Path) else str(run.path)

    def _shown_runs(self) -> list[Followed]:
        runs = self._following.runs
        first = len(runs) - _MOST_RUNS if isinstance(self._following.source, Path) else 0
        return [run for run in runs if self._switched.get(self._key(run), run.number >= first or run.was_running)]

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
            is_stale = self._wake.wait(self._interval)

    def _look(self) -> bool:
        return self._following.look({*self._shown_runs(), *self._following.runs[-_MOST_LISTED:]})

    def _draw(self) -> None:
        styles = styles_of(self._shown_runs())
        kinds = {name: kind for run in styles for name, kind in run.series.items()}
        plain = [name for name in kinds if not name.startswith("non_finite/")]  # the legend has those
        plain.sort(key=lambda name: (kinds[name] != "number", "/" in name and kinds[name] == "array"))
        self._drawn = plain[:_MOST_CHARTS]
        histories = {name: histories_of(name, styles) for name in self._shown_charts}
        layers = layers_of(x for own in histories.values() if has_one_layer_on_show(own) for x in own.values())
        options = tuple((str(layer), layer) for layer in layers)
        if options and options != self.layer.options:  # else the slider is the user's alone
            offer(self.layer, options, self._wanted_layer)
        set_visible(self.layer, len(layers) > 1)
        offer(self.add, [("", None), *((name, name) for name in sorted(kinds.keys() - histories.keys()))], None)
        charts = [
            chart(name, own, styles, Look(self.smoothing.value, name in self.log_scale, self.layer.value))
            for name, own in histories.items()
        ]
        self.view.show(node("div.wb-charts", *charts) if charts else node("div.wb-muted", self._hint(styles)))
        self.legend.show(*self._legend(styles))

    def _hint(self, shown: Styles) -> str:
        if not shown:
            return "Tick a run above." if self._following.runs else "Waiting for a run to start."
        return "Add a chart above." if self.charts == [] else "Waiting for something to be logged."

    def _legend(self, styles: Styles) -> list[Node | None]:
        every = self._following.runs
        usual = [run for run in every if run in styles or run.was_running or run.number >= len(every) - _MOST_LISTED]
        # What is drawn from the start comes first, and the newest next. A tick moves nothing from under the mouse.
        saved = self._saved.get("runs", {})
        listed = sorted(
            every if self._lists_all else usual, key=lambda x: x.was_running or saved.get(self._key(x), False)
        )
        chips = [_chip(run, self._key(run), styles.get(run)) for run in reversed(listed)]
        label = "List only the newest runs" if self._lists_all else f"List all {len(every):,} runs"
        more = node("div", button(label, "all", not self._lists_all)) if len(usual) < len(every) else None
        return [node("div.wb-wrap.wb-runs.wb-scroll", *chips), more]


def _chip(run: Followed, key: str, style: dict[str, Any] | None) -> Node:
    """`style` is that of the run's lines, or None if it is not ticked."""
    switch = node("input", type="checkbox", checked=bool(style), action=["run", key, not style], aria_label=run.label)
    marks = [node(f"span.wb-{run.status}", run.status)]
    tips = [run.label, run.error]
    if found := style and run.non_finite:
        marks.append(node("span.wb-failed", f"not finite at step {found['step']}"))
        tips.append(f"First in the {found['where']}" + f" of layer {found['layer']}" * (found["layer"] is not None))
    if run.error and run.status not in ("damaged", "deleted"):
        marks.append(node("span.wb-damaged", "damaged"))
    tag, swatch = ("span.wb-hook", drawing.swatch(style)) if style else ("span.wb-hook.wb-off", None)
    return node(tag, switch, swatch, run.name, *marks, tip="\n".join(filter(None, tips)))
