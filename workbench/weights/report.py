"""What lives where in an offloaded model, and what moving it has cost."""

import html
from dataclasses import dataclass

import pandas as pd
from torch import nn

from ..anatomy.models import transformer_in
from .checkpoint import Stored
from .neurons import SparseMlps
from .streamer import Streamer


@dataclass(frozen=True, repr=False)
class Offloading:
    """`model.offloading`. Sizes are bytes; `bytes_moved` and `seconds_waiting` count up as the model runs."""

    streamer: Streamer
    budget: int
    resident: int
    buffers: int
    draft: int
    _sizes: dict[str, int]  # of each matrix
    sparse: SparseMlps | None

    @property
    def approximate(self) -> str | None:
        """How the model differs from the true one, if it does."""
        return None if self.sparse is None else self.sparse.description

    @property
    def bytes_moved(self) -> int:
        return self.streamer.bytes_moved

    @property
    def seconds_waiting(self) -> float:
        return self.streamer.seconds_waiting

    @property
    def streamed(self) -> int:
        """As stored, which is what a pass moves if it needs every expert and neuron. Lookup tables are left out."""
        return sum(weight.stored_bytes for weight in self.streamer.weights if not weight.is_lookup)

    @property
    def plan(self) -> pd.DataFrame:
        """Each matrix's tier and size. Vectors and buffers always stay on the compute device."""
        tiers = {w.name: "disk" if isinstance(w.sources[0], Stored) else "host" for w in self.streamer.weights}
        rows = {name: (tiers.get(name, str(self.streamer.device)), size) for name, size in self._sizes.items()}
        return pd.DataFrame.from_dict(rows, orient="index", columns=["tier", "bytes"])

    def _lines(self) -> dict[str, str]:
        tiers = self.plan.groupby("tier")["bytes"].sum()
        sizes = {
            f"budget on {self.streamer.device}": self.budget,
            "resident weights": self.resident,
            "buffers and caches": self.buffers,
            **({f"{self.streamer.draft_bits}-bit draft": self.draft} if self.draft else {}),
            **{f"weights on {tier}": tiers[tier] for tier in ("disk", "host") if tier in tiers},
            "moved in a whole pass": self.streamed,
            "moved so far": self.bytes_moved,
        }
        lines = {name: f"{size / 1e6:,.1f} MB" for name, size in sizes.items()}
        lines["waited so far"] = f"{self.seconds_waiting:,.2f} s"
        return lines | ({"approximate": self.approximate} if self.approximate else {})

    def __repr__(self) -> str:
        return "\n".join(f"{name:<22}{value:>14}" for name, value in self._lines().items())

    def _repr_html_(self) -> str:
        escaped = [map(html.escape, line) for line in self._lines().items()]
        rows = (f"<tr><th>{name}</th><td>{value}</td></tr>" for name, value in escaped)
        return f"<table>{''.join(rows)}</table>"


def offloading_of(model: nn.Module) -> Offloading | None:
    """None if the model has no memory budget."""
    found = vars(transformer_in(model)).get("offloading")
    return found if isinstance(found, Offloading) else None
