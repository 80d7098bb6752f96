"""The power spectrum along positions: how fast a layer's features change from token to token."""

import matplotlib as mpl
import numpy as np
import xarray as xr
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from .figures import new_figure
from .heatmaps import read_values
from .labels import set_title, slice_title
from .registry import visualizer
from .rows import positions_of, sample_rows
from .sketches import Sketch

_FEWEST_TOKENS = 4


def power_along_positions(array: xr.DataArray, *, skip_first: bool = True) -> xr.DataArray:
    """Compute the periodogram along each sample's positions, averaged over samples and features.

    Each feature's mean is removed, so zero is left out, and white noise of variance v has power v everywhere.

    Parameters
    ----------
    array
        A captured variable at consecutive positions. Samples of under four tokens do not count.
    skip_first
        Whether to leave position 0 out. In most models it is one huge spike, whose flat spectrum hides the rest.

    Returns
    -------
    xarray.DataArray
        Over `frequency`, in cycles per token, and `layer` if the array has it.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> acts = wb.capture(model, "The cat sat on the mat.", "post_mlp", layers=[0, 1])
    >>> wb.views.power_along_positions(acts["post_mlp"]).dims
    ('layer', 'frequency')
    """
    if "token" not in array.dims:
        raise ValueError(f"A spectrum needs the dim `token`, but this array has ({', '.join(map(str, array.dims))}).")
    samples = _long_samples(array, skip_first)
    length = max(map(len, samples))  # shorter samples are padded with zeros, to share one grid of frequencies
    kept = ["layer"] if "layer" in array.dims else []
    array = array.transpose(*kept, "token", ...)

    total = np.zeros(())
    for rows in samples:  # one at a time, so that a store of any size streams
        values = read_values(array.isel(token=rows)).reshape(array.sizes.get("layer", 1), len(rows), -1)
        if np.isinf(values).any():
            raise ValueError("This array holds infinities, as masked scores do, so it has no spectrum.")
        spectrum = np.fft.rfft(values - values.mean(axis=1, keepdims=True), n=length, axis=1)[:, 1:]
        total = total + np.nanmean(np.abs(spectrum) ** 2, axis=2) / len(rows)  # NaN pads the narrower layers

    coords = {name: coord for name, coord in array.coords.items() if set(coord.dims) <= set(kept)}
    return xr.DataArray(
        (total if kept else total[0]) / len(samples),
        dims=[*kept, "frequency"],
        coords={**coords, "frequency": np.fft.rfftfreq(length)[1:]},
        name=array.name,
    )


def _spectrum(array: xr.DataArray) -> Sketch:
    return Sketch("lines", power_along_positions(array), "mean power", log=True)


@visualizer(dims=["token", "*"], optional=["layer"], sketch=_spectrum)
def power_spectrum(array: xr.DataArray, *, skip_first: bool = True) -> Figure:
    """Draw `power_along_positions(array)`, a line for each layer. A text that repeats every n tokens peaks at 1/n.

    Parameters
    ----------
    array
        A captured variable at consecutive positions, with `token`, one dim of features, and perhaps `layer`.
    skip_first
        Whether to leave position 0 out. In most models it is one huge spike, whose flat spectrum hides the rest.

    Returns
    -------
    matplotlib.figure.Figure
        A notebook shows it as a cell's last value, and `savefig` saves it.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> acts = wb.capture(model, "The cat sat on the mat.", "post_mlp", layers=[0, 1])
    >>> figure = wb.views.power_spectrum(acts["post_mlp"])
    """
    power = power_along_positions(array, skip_first=skip_first)
    if power.sizes.get("layer") == 1:
        power = power.squeeze("layer")
    figure = new_figure()
    axes = figure.subplots()
    if "layer" in power.dims:
        layers = power["layer"].values
        colours = ListedColormap(mpl.colormaps["viridis"](np.linspace(0, 0.9, 256)))  # its last yellow is lost on white
        scale = ScalarMappable(Normalize(layers.min(), layers.max()), colours)
        for layer, line in zip(layers, power.values, strict=True):
            axes.plot(power["frequency"], line, color=scale.to_rgba(layer), linewidth=1.4)
        bar = figure.colorbar(scale, ax=axes, label="layer", ticks=MaxNLocator(integer=True), pad=0.02, aspect=30)
        bar.ax.spines[:].set_visible(False)
    else:
        axes.plot(power["frequency"], power.values, linewidth=1.6)

    set_title(axes, slice_title(power))
    axes.set(
        xlabel="frequency (cycles per token)",
        ylabel="mean power, without the first token" if skip_first else "mean power",
        xlim=(0, 0.5),
        yscale="log" if (power > 0).any() else "linear",
    )
    axes.grid(color="#e9e9e9")
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def _long_samples(array: xr.DataArray, skip_first: bool) -> list[np.ndarray]:
    """The indices along `token` of each sample that is long enough."""
    positions = positions_of(array)
    runs = [rows[positions[rows] >= skip_first] for rows in sample_rows(array)]
    runs = [run for run in runs if len(run) >= _FEWEST_TOKENS]
    if not runs:
        raise ValueError(
            f"A spectrum needs a sample of at least {_FEWEST_TOKENS + skip_first} tokens. "
            "Use a longer text, and capture all of its tokens."
        )
    if any((np.diff(positions[run]) != 1).any() for run in runs):
        raise ValueError("A spectrum needs consecutive positions, but this array skips some. Capture all tokens.")
    return runs
