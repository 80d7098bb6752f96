"""Features whose file names the MLP or attention module, and which we read at what that module adds to the stream."""

from typing import Any

from ..anatomy import anatomy_of
from ..anatomy.sites import Operation
from ..variables.names import V
from ..variables.variable import Layers, Point
from .variable import Features


class ModuleOutputFeatures(Features):
    """In most models the two are one tensor. A model in which they differ, as Gemma 2's norms make them, is refused."""

    names_branch = True

    def sites(self, places: Any, layers: Layers) -> dict[Point, Any]:
        sites, anatomy = super().sites(places, layers), anatomy_of(places.model)
        (point,) = sites
        way, site = anatomy.projections.get(point.written), anatomy.sites[point.written]
        block = anatomy.blocks[point.layer or 0]
        adds_stream_itself = isinstance(site, Operation) and site.name == "add" and site.path != block
        if adds_stream_itself or (way is not None and (way.norm is not None or way.is_scaled)):
            part = "MLP" if point.written.variable == V.MLP_RESIDUAL else "attention"
            raise ValueError(
                f"{self} was trained on the output of the {part} module, which in this model is not {point.written}. "
                f"Load it with that module's path in {block} as {'variable=' if self.writes is None else 'writes='}"
                f"{'' if self.writes is None else ', and the path of the norm before it as variable='}."
            )
        return sites
