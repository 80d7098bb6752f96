"""Latency, throughput and memory of generation, against the prompt's length."""

import itertools

import xarray as xr
from matplotlib.figure import Figure

from .figures import LINE_COLOURS, new_figure
from .registry import result_visualizer
from .selections import with_dims

_PANELS = {
    "first_token": ("first token (ms)", 1e3),
    "per_token": ("each later token (ms)", 1e3),
    "tokens_per_second": ("tokens a second", 1),
    "peak_memory": ("peak memory (GB)", 1e-9),
}
_SERIES = {"method": "{}", "batch_size": "batch of {}", "new_tokens": "{} new tokens"}


@result_visualizer("wb.profile", xr.Dataset, holds=list(_PANELS))
def generation_profile(profile: xr.Dataset) -> Figure:
    """Draw each measure's median over the repeats, with a line for each method, batch size and number of new tokens.

    Parameters
    ----------
    profile
        The result of `wb.profile`, or a selection from it.

    Returns
    -------
    matplotlib.figure.Figure
        A notebook shows it as a cell's last value, and `savefig` saves it.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> figure = wb.views.generation_profile(wb.profile(model, [4, 8], new_tokens=2, repeats=1))
    """
    figure = new_figure(7.5, 5)
    for axes, (name, (label, scale)) in zip(figure.subplots(2, 2, sharex=True).flat, _PANELS.items(), strict=True):
        values = with_dims(profile[name], "prompt_length", "repeat", *_SERIES).sortby("prompt_length")
        values = values.median("repeat", skipna=False) * scale
        styles = itertools.cycle(itertools.product("os^D", LINE_COLOURS))
        for case in itertools.product(*(values[dim].values for dim in _SERIES)):
            chosen = dict(zip(_SERIES, case, strict=True))
            named = [_SERIES[dim].format(x) for dim, x in chosen.items() if values.sizes[dim] > 1 or dim == "method"]
            marker, colour = next(styles)
            axes.plot(values["prompt_length"], values.sel(chosen), marker=marker, color=colour, label=", ".join(named))
        axes.set(ylabel=label, xticks=values["prompt_length"].values)
        axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
        axes.grid(axis="y", color="#e9e9e9")
        axes.tick_params(length=2, color="#999999", labelsize=9)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("tokens in the prompt", fontsize=10)
    figure.legend(handles=figure.axes[0].lines, loc="outside upper center", ncols=3, frameon=False, fontsize=9)
    return figure
