"""The effect of a patching sweep: how far each patch moves the metric from its corrupt value."""

import math

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from .characters import readable_tokens
from .figures import new_figure
from .heatmaps import MISSING_COLOUR, heatmap, read_values, scale_limit
from .labels import (
    MOST_LABELS,
    SLANTED,
    label_axis,
    picked,
    plain_text,
    running_text,
    samples_title,
    set_title,
    token_label,
)
from .registry import result_visualizer
from .selections import with_dims
from .sketches import Sketch

CHANGED_COLOUR = "#b35806"

_POSITIVE, _NEGATIVE = "#c43c3c", "#327cb7"  # from the two arms of the heatmap's scale
_MOST_BARS = 200  # more bars or cells than this are thinner than a line
_NAMED_PEAKS = 5
_TOP_FEATURES = 20
_MOST_SLANTED = 28  # more labels would overlap
_OTHERS, _ERROR = "all others", "error"
_VARIED = "only a number where the pairs' tokens differ"


def _change(effect: xr.DataArray) -> Sketch | None:
    if len(_swept(effect)) != 2 or effect.name is None:
        return None
    change = _shown_change(effect, False, _TOP_FEATURES)
    notes = [f"the strongest of {effect.sizes['feature']:,} features"] if "feature" in effect.dims else []
    if _has_tokens(effect):
        texts, varies = _shared_tokens(effect, "")
        change.coords["token_text"] = (
            "position",
            np.where(varies, [f"({at})" for at in change["position"].values], texts),
        )
        notes += [_VARIED] * bool(varies.any())
    title = " · ".join([*_title(effect), *notes])
    return Sketch("grid", change, f"change in {effect.name}", signed=True, title=title)


@result_visualizer("wb.patch or wb.path_patch", xr.DataArray, ["clean", "corrupt", "sample"], _change)
def patching_effect(
    effect: xr.DataArray, *, fraction: bool = False, limit: float | None = None, top: int | None = None
) -> Figure:
    """Draw the mean over samples of `effect - effect.corrupt`: a heatmap of two patched dims, or bars for one.

    Means are over the pairs that reach a position, and a cell that none reaches is grey. Of a dictionary's features,
    the strongest are drawn, in order. Below them come the error and, for an attribution, the sum of all others.

    Parameters
    ----------
    effect
        The result of `wb.patch` or `wb.path_patch`, or a selection from it, with no arithmetic done on it.
    fraction
        Whether to divide by the mean of `clean - corrupt`, so that 0 is the corrupt run and 1 the clean one.
    limit
        Where the scale ends, by default at the largest magnitude.
    top
        How many features to draw, by default 20.

    Returns
    -------
    matplotlib.figure.Figure
        A notebook shows it as a cell's last value, and `savefig` saves it.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> metric = wb.logit_diff(" France", " Italy")
    >>> effect = wb.patch(model, "So Paris is in", "So Rome is in", "pre_block", metric=metric, layers=[10, 11])
    >>> figure = wb.views.patching_effect(effect, fraction=True)
    """
    if effect.name is None:  # arithmetic drops the name but keeps `corrupt`, which would be subtracted twice
        raise ValueError(
            "patching_effect takes the raw metric, but this array has lost its name, as it does in arithmetic. "
            "Pass the sweep as it was returned, or draw your own numbers with wb.views.heatmap(array, signed=True)."
        )
    if len(_swept(effect)) > 2:
        effect = effect.squeeze([dim for dim in _swept(effect) if effect.sizes[dim] == 1])
    if len(dims := _swept(effect)) not in (1, 2):
        remedy = f" Pick first, as in effect.sel({dims[0]}={effect[dims[0]].values[0]})." if dims else ""
        raise ValueError(f"patching_effect draws one or two swept dims, but this sweep has {len(dims)}.{remedy}")
    if top is not None and ("feature" not in dims or not isinstance(top, int | np.integer) or top < 1):
        raise ValueError(f"top={top!r}: it is a number of features, from 1, for a sweep over 'feature'.")

    change = _shown_change(effect, fraction, top or _TOP_FEATURES)
    dims = list(map(str, change.dims))
    label = f"fraction of {effect.name} recovered" if fraction else f"change in {effect.name}"
    bars = _ranked_bars if "feature" in dims else _bars
    figure = heatmap(change, limit=limit, label=label, signed=True) if len(dims) == 2 else bars(change, limit, label)
    axes = figure.axes[0]
    if "feature" in dims:
        _label_features(axes, change["feature"].values, effect.sizes["feature"])
    elif max(change.shape) > _MOST_BARS:
        _name_peaks(axes, change)
    along_positions = axes.xaxis if dims[-1] == "position" else axes.yaxis
    if "position" in dims and effect["position"].dtype.kind not in "iuf":
        _label_names(along_positions, effect["position"].values)
    elif _has_tokens(effect):
        _label_positions(along_positions, effect)
        figure.set_figheight(figure.get_figheight() + 0.9 * (dims[-1] == "position"))
    set_title(axes, *_title(effect))
    return figure


def _title(effect: xr.DataArray) -> list[str]:
    method = effect.attrs.get("method", "exact")
    parts = [
        effect.attrs.get("variable", ""),
        f"windows of {effect.attrs['window']} layers" if "window" in effect.attrs else "",
        {"exact": "", "attribution": "estimated by attribution"}.get(method, method),
        *picked(effect, "layer", "position", "head", "neuron", "feature"),
        samples_title(effect),
    ]
    return list(filter(None, parts))


def _swept(effect: xr.DataArray) -> list[str]:
    return [str(dim) for dim in effect.dims if dim != "sample"]


def _has_tokens(effect: xr.DataArray) -> bool:
    """Whether it is swept over single tokens. Named positions have no ids, and are labelled with their names."""
    return "position" in effect.dims and "token_id" in effect.coords


def _shown_change(effect: xr.DataArray, fraction: bool, top: int) -> xr.DataArray:
    """The mean change. Along `feature`, which then comes first, it has named rows for what a figure can show."""
    change = _mean_change(effect, fraction)
    if "feature" not in change.dims:
        return change
    change = change.transpose("feature", ...)
    sizes = np.nan_to_num(np.abs(change.values)).reshape(len(change), -1).max(1)
    order, count = np.argsort(-sizes, kind="stable"), min(top, max(1, int(np.count_nonzero(sizes))))
    rows = {str(change["feature"].values[at]): change.values[at] for at in order[:count]}
    if effect.attrs.get("method") == "attribution" and count < len(order):  # exact effects do not add up
        rows[_OTHERS] = change.values[order[count:]].sum(0)
    if "error" in effect.coords:
        rows[_ERROR] = _mean_change(effect["error"], fraction).values
    coords = {dim: change[dim].values for dim in change.dims} | {"feature": list(rows)}
    return xr.DataArray(np.stack(list(rows.values())), coords, change.dims)


def _mean_change(effect: xr.DataArray, fraction: bool) -> xr.DataArray:
    effect = with_dims(effect, "sample")
    change = effect - effect["corrupt"]
    mean = change.mean("sample")
    if fraction:
        # A ratio of means: one pair whose two runs nearly agree would swamp a mean of ratios.
        gap = (effect["clean"] - effect["corrupt"]).where(change.notnull()).mean("sample")
        if not (abs(gap) > 0).any():
            raise ValueError("The clean and corrupt runs have the same mean metric, so there is nothing to recover.")
        mean = mean / gap.where(gap != 0)
    return mean.reset_coords(drop=True)


def _bars(change: xr.DataArray, limit: float | None, label: str) -> Figure:
    values = read_values(change)
    figure = new_figure(7.5, 3.2)
    axes = figure.subplots()
    draw = axes.bar if len(values) <= _MOST_BARS else lambda x, y, color: axes.vlines(x, 0, y, color=color)
    draw(np.arange(len(values)), values, color=np.where(values < 0, _NEGATIVE, _POSITIVE).tolist())
    for index in np.flatnonzero(np.isnan(values)).tolist():
        axes.axvspan(index - 0.5, index + 0.5, color=MISSING_COLOUR, linewidth=0)
    axes.axhline(0, color="#333333", linewidth=0.7)
    reach = scale_limit(values * 1.1, limit)
    axes.set_ylim(-reach, reach)
    axes.set_ylabel(label, **plain_text())
    label_axis(axes.xaxis, change, str(change.dims[0]))
    axes.tick_params(length=2, color="#999999", labelsize=9)
    axes.spines[:].set_visible(False)
    return figure


def _ranked_bars(change: xr.DataArray, limit: float | None, label: str) -> Figure:
    """A bar to the left or right for each row, with its value beside it."""
    values, figure = read_values(change), new_figure()
    axes, reach = figure.subplots(), scale_limit(values * 1.2, limit)
    bars = axes.barh(np.arange(len(values)), values, color=np.where(values < 0, _NEGATIVE, _POSITIVE).tolist())
    axes.bar_label(bars, fmt="{:.3g}", padding=3, fontsize=8)
    axes.axvline(0, color="#333333", linewidth=0.7)
    axes.set(xlim=(-reach, reach), ylim=(len(values) - 0.5, -0.5))
    axes.set_xlabel(label, **plain_text())
    axes.tick_params(length=2, color="#999999", labelsize=9)
    axes.spines[:].set_visible(False)
    return figure


def _label_features(axes: Axes, names: np.ndarray, width: int) -> None:
    """Name every row, and draw a line below those that are features."""
    count = np.isin(names, [_OTHERS, _ERROR], invert=True).sum()
    axes.set_yticks(range(len(names)), names, fontsize=9)
    axes.set_ylabel("feature" if count == width else f"feature (top {count} of {width:,})")
    if count < len(names):
        axes.axhline(count - 0.5, color="#333333", linewidth=0.7)
    axes.figure.set(figheight=1.3 + 0.19 * max(len(names), 8))


def _name_peaks(axes: Axes, change: xr.DataArray) -> None:
    """Ring the largest effects and number them along the longest dim, where the eye cannot read an index."""
    sizes, longest = np.nan_to_num(np.abs(change.values)), int(np.argmax(change.shape))
    for flat in np.argsort(-sizes, axis=None)[: min(_NAMED_PEAKS, np.count_nonzero(sizes))]:
        cell = np.unravel_index(flat, sizes.shape)
        x, y = (cell[0], change.values[cell]) if change.ndim == 1 else cell[::-1]
        axes.plot(x, y, "o", markersize=9, markerfacecolor="none", color=_POSITIVE if change[cell] > 0 else _NEGATIVE)
        index = change[change.dims[longest]].values[cell[longest]]
        axes.annotate(str(index), (x, y), (7, 0), textcoords="offset points", va="center", fontsize=8)


def _shared_tokens(effect: xr.DataArray, side: str) -> tuple[np.ndarray, np.ndarray]:
    """The token at each position, and whether pairs differ there, so that no token can stand for their mean."""
    ids, texts = (
        with_dims(effect[side + name], "sample").transpose("position", "sample").values
        for name in ("token_id", "token_text")
    )
    first = xr.DataArray(texts[:, 0], dims="token")
    first = first.assign_coords(token_text=first, position=("token", effect["position"].values))
    return np.array(readable_tokens(first), object), (ids != ids[:, :1]).any(1)


def _label_names(axis: Axis, names: np.ndarray) -> None:
    """Names are words, whose spaces need no mark as those of tokens do."""
    ticks = range(0, len(names), math.ceil(len(names) / MOST_LABELS))
    slant = SLANTED if axis.axes.xaxis is axis else {}
    axis.set_ticks(ticks, [running_text(str(names[at])) for at in ticks], fontsize=9, **slant, **plain_text())


def _label_positions(axis: Axis, effect: xr.DataArray) -> None:
    """Label each position with its number, and with the tokens that all pairs have there."""
    (clean, clean_varies), (corrupt, corrupt_varies) = (_shared_tokens(effect, side) for side in ("", "corrupt_"))
    changed = with_dims(effect["token_id"] != effect["corrupt_token_id"], "sample").any("sample").values
    varies = clean_varies | corrupt_varies

    # Of a long prompt, each stretch gets one label: its first changed token, if it has one.
    step = math.ceil(len(changed) / MOST_LABELS)
    ticks = [start + int(changed[start : start + step].argmax()) for start in range(0, len(changed), step)]
    labels = []
    for at in ticks:
        sides = [] if varies[at] else [clean[at], corrupt[at]][: 1 + changed[at]]
        labels.append(f"{' → '.join(map(token_label, filter(None, sides)))}  {effect['position'].values[at]}")
    across = axis.axes.xaxis is axis
    slant = {} if not across else SLANTED if len(ticks) <= _MOST_SLANTED else {"rotation": 90}
    axis.set_ticks(ticks, labels, fontsize=9, **slant, **plain_text())
    for tick_label, at in zip(axis.get_ticklabels(), ticks, strict=True):
        if changed[at]:
            tick_label.set_color(CHANGED_COLOUR)

    notes = ["orange: clean → corrupt"] * bool(changed.any()) + [_VARIED] * bool(varies.any())
    separator, size = (" ", 10) if across else ("\n", 9)
    axis.set_label_text(f"position{separator}({'; '.join(notes)})" if notes else "position", fontsize=size)
