"""What a model has inside, as text and as a notebook table."""

import html
import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import pandas as pd
import torch.distributed as dist
from dask.utils import format_bytes
from torch import nn

from .anatomy import anatomy_with
from .anatomy.models import transformer_in
from .anatomy.parallel import is_split
from .anatomy.sites import Anatomy
from .engine.shortcuts import Shortcuts
from .variables.names import V
from .variables.variable import Point


@dataclass(frozen=True, repr=False)
class Description:
    """`variables` passed the check on this model, and `missing` says why each of the others did not."""

    name: str
    variables: tuple[V, ...]
    missing: dict[V, str]
    layers: dict[V, tuple[int, ...]]  # empty outside the blocks
    dims: dict[V, dict[str, int | None]]  # besides batch and position; the widest, where layers differ
    parts: pd.DataFrame  # parameters and bytes
    plain_stream: bool  # whether pre_block + attn_residual + mlp_residual = post_mlp in every layer
    shortcuts: dict[str, str | None]  # why each is not taken, or None
    ranks: int = 1  # that share the model

    def __repr__(self) -> str:
        tables = (frame.to_string(justify="left", formatters=_left_aligned(frame)) for frame in self._tables())
        return "\n\n".join([self.name, *tables, *self._notes()])

    def _repr_html_(self) -> str:
        tables = "".join(frame.to_html(justify="left", border=0) for frame in self._tables())
        tables = tables.replace("<td>", '<td style="text-align: left">').replace(
            "<th>", '<th style="text-align: left">'
        )
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self._notes())
        # The classes keep Jupyter from reading a $ in a name as the start of a formula.
        return f'<div class="tex2jax_ignore mathjax_ignore"><b>{html.escape(self.name)}</b>{tables}{notes}</div>'

    def _tables(self) -> list[pd.DataFrame]:
        found = {
            str(v): {"what a hook gets": self._shape(v), "layers": _ranges(self.layers[v])} for v in self.variables
        }
        missing = {str(variable): {"missing, because": reason} for variable, reason in self.missing.items()}
        parts = {
            part: {"parameters": f"{count:,}", "size": format_bytes(int(size))}
            for part, count, size in (*self.parts.itertuples(), ("total", *self.parts.sum()))
        }
        return [pd.DataFrame.from_dict(table, orient="index") for table in (found, missing, parts) if table]

    def _shape(self, variable: V) -> str:
        axes = [dim if size is None else f"{dim} {size}" for dim, size in self.dims[variable].items()]
        axes.insert(variable.token_axis - 1, "position - 1" if variable.looks_ahead else "position")
        return f"({', '.join(['batch', *axes])})"

    def _notes(self) -> list[str]:
        notes = [
            f"Shortcut not taken: {name.replace('_', ' ')}, since {why}." for name, why in self.shortcuts.items() if why
        ]
        if V.ATTN_RESIDUAL in self.variables and not self.plain_stream:
            notes.insert(
                0, "The stream is also normalised, scaled or added to inside blocks, so the residuals do not sum to it."
            )
        if self.ranks > 1:
            notes.append(f"The model is split over {self.ranks} ranks. Shapes and sizes are those of the whole.")
        return notes


def describe(model: nn.Module) -> Description:
    """Check a model, and say which variables it has, which it lacks and why, and where its parameters are.

    Parameters
    ----------
    model
        The model to check. docs/variables.md says what is checked.

    Returns
    -------
    Description
        A notebook shows it as tables. Its fields include `variables`, `missing`, `layers`, `dims` and `parts`.

    Examples
    --------
    >>> model = wb.load("openai-community/gpt2")
    >>> wb.describe(model).dims["post_act"]
    {'neuron': 3072}
    """
    anatomy = anatomy_with(model, list(V))
    variables = tuple(filter(anatomy.has, V))
    transformer, shortcuts = transformer_in(model), Shortcuts(model, anatomy)
    return Description(
        name=f"{getattr(transformer, 'name_or_path', '')} {type(transformer).__name__}".strip(),
        variables=variables,
        missing={variable: anatomy.why_missing(variable) for variable in V if variable not in variables},
        layers={variable: anatomy.layers(variable) for variable in variables},
        dims={variable: _dims(anatomy, variable) for variable in variables},
        parts=_parts(model, anatomy),
        plain_stream=bool(anatomy.blocks) and anatomy.plain_layers == set(anatomy.layers(V.PRE_BLOCK)),
        shortcuts={name: shortcuts.fault(name) for name in Shortcuts.NAMES if anatomy.blocks},
        ranks=dist.get_world_size() if is_split(model) else 1,
    )


def _dims(anatomy: Anatomy, variable: V) -> dict[str, int | None]:
    widths = zip(*(anatomy.widths[point] for point in anatomy.sites if point.variable == variable), strict=True)
    return {dim: None if dim == "key" else max(sizes) for dim, sizes in zip(variable.dims, widths, strict=True)}


def _parts(model: nn.Module, anatomy: Anatomy) -> pd.DataFrame:
    """A weight that two parts share counts once, for the first."""
    embedding = anatomy.sites.get(Point(V.POST_TOK_EMBEDDINGS))
    named = {embedding and embedding.path: "token embedding"} | anatomy.parts | {anatomy.head: "unembedding"}
    named = dict.fromkeys(anatomy.blocks, "rest of the blocks") | named
    rows = []
    for name, weight in model.named_parameters():
        owners = [name.rsplit(".", cut)[0] for cut in range(1, name.count(".") + 1)]
        part = next((named[path] for path in owners if path in named), "outside the blocks")
        rows.append((part, weight.numel(), weight.numel() * weight.element_size()))
    return pd.DataFrame(rows, columns=["part", "parameters", "bytes"]).groupby("part", sort=False).sum()


def _ranges(layers: Iterable[int]) -> str:
    runs = [
        [layer for _, layer in run] for _, run in itertools.groupby(enumerate(layers), lambda pair: pair[1] - pair[0])
    ]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _left_aligned(frame: pd.DataFrame) -> dict[str, object]:
    return {column: f"{{:<{frame[column].str.len().max()}}}".format for column in frame}
