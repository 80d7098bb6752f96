"""From a variable and its layers to the sites of one model, or to the reason why it has none."""

import math
from dataclasses import dataclass

from torch import nn

from ..variables.names import unknown_variable
from ..variables.selection import in_range
from ..variables.variable import Layers, Point, Variable
from . import anatomy_of, anatomy_with
from .parallel import is_split
from .sites import DerivedSite, ModuleOutput, Sites
from .slices import Slices


def sites_of(model: nn.Module, variable: Variable, layers: Layers = None) -> Sites:
    """Where a variable is in this model, in order of layer. An error says why, if it is not there."""
    sites = variable.sites(_PlacesOf(model), layers if variable.is_in_blocks else None)
    if layers is not None and not variable.is_in_blocks:
        raise ValueError(f"{variable} is not a variable of each block, so it takes no `layers`.")
    return dict(sorted(sites.items()))


@dataclass(frozen=True)
class _PlacesOf:
    model: nn.Module

    def of_name(self, variable: Variable, layers: Layers) -> Sites:
        anatomy = anatomy_with(self.model, [variable])
        if not anatomy.has(variable):
            reason = anatomy.why_missing(variable)
            raise ValueError(f"This model has no {variable}: {reason}. wb.describe(model) lists what it has.")
        if layers is None:
            return anatomy.sites_of(variable)
        points = [Point(variable, layer) for layer in in_range(layers, len(anatomy.blocks), "layer")]
        for point in points:
            if point not in anatomy.sites:
                having = list(anatomy.layers(variable))
                raise ValueError(f"This model has no {point}: {anatomy.reasons[point]}. Layers {having} have it.")
        return {point: anatomy.sites[point] for point in points}

    def of_module(self, path: Variable) -> Sites:
        modules = dict(self.model.named_modules(remove_duplicate=False))
        if not path or path not in modules:
            raise unknown_variable(path, modules)
        if type(modules[path]).forward is nn.Module.forward:
            raise ValueError(f"{path!r} only holds other modules, and never runs. Hook one of them, by its path.")
        return {Point(path): ModuleOutput(str(path), slices=self._slices_of(modules[path], path))}

    def of_derived(self, variable: Variable, layer: int | None) -> Sites:
        layers, anatomy = None if layer is None else (layer,), anatomy_of(self.model)
        parts = sites_of(self.model, variable.source, layers) | sites_of(self.model, variable.written, layers)
        paths = [str(point.variable) for point in parts if point.variable.dims is None]
        for path in paths if anatomy.blocks else ():  # without blocks, the model was not seen to run
            if anatomy.token_axes.get(path) != 1 or len(anatomy.token_shapes[path]) != 1:
                raise ValueError(f"{variable} needs one vector for each token, which {path} was not seen to give.")
        blocks = {next((b for b in anatomy.blocks if f"{path}.".startswith(f"{b}.")), None) for path in paths}
        if len(blocks) > 1 or (len(paths) == 1 < len(parts) and blocks != {None}):
            raise ValueError(
                f"{variable} must read and write in one block, and {' and '.join(map(str, parts))} do not."
            )
        source, site = next(iter(parts.items()))
        return {Point(variable, source.layer): DerivedSite(site.path, tuple(parts.items()), slices=site.slices)}

    def width_of(self, point: Point) -> int | None:
        anatomy = anatomy_of(self.model)
        shape = anatomy.widths.get(point) or anatomy.token_shapes.get(point.variable)
        return None if shape is None else math.prod(shape)

    def _slices_of(self, module: nn.Module, path: str) -> Slices | None:
        if not is_split(self.model):
            return None
        first_path = next(name for name, other in self.model.named_modules() if other is module)
        slices = anatomy_of(self.model).module_slices.get(first_path, "it was not seen to run on text alone")
        if isinstance(slices, str):
            raise ValueError(f"The output of {path} cannot be had whole in a model that is split over ranks: {slices}.")
        return slices
