"""From a variable and its layers to the sites of one model, or to the reason why it has none."""

from torch import nn

from ..variables.names import IN_BLOCKS, Point, V, unknown_variable
from ..variables.selection import in_range
from . import anatomy_of
from .parallel import is_split
from .sites import ModuleOutput, Site
from .slices import Slices


def sites_of(model: nn.Module, variable: str, layers: tuple[int, ...] | None) -> dict[Point, Site]:
    """Where a variable is in this model. An error says why, if it is not there."""
    if not isinstance(variable, V):
        modules = dict(model.named_modules(remove_duplicate=False))
        if not variable or variable not in modules:
            raise unknown_variable(variable, modules)
        if type(modules[variable]).forward is nn.Module.forward:
            raise ValueError(f"{variable!r} only holds other modules, and never runs. Hook one of them, by its path.")
    if layers is not None and variable not in IN_BLOCKS:
        raise ValueError(f"{variable} is not a variable of each block, so it takes no `layers`.")
    if not isinstance(variable, V):
        return {Point(variable): ModuleOutput(variable, slices=_slices_of(model, variable))}
    anatomy = anatomy_of(model)
    if not anatomy.has(variable):
        reason = anatomy.why_missing(variable)
        raise ValueError(f"This model has no {variable}: {reason}. wb.describe(model) lists what it has.")
    if layers is None:
        return {point: site for point, site in anatomy.sites.items() if point.variable == variable}
    points = [Point(variable, layer) for layer in in_range(layers, len(anatomy.blocks), "layer")]
    for point in points:
        if point not in anatomy.sites:
            having = list(anatomy.layers(variable))
            raise ValueError(f"This model has no {point}: {anatomy.reasons[point]}. Layers {having} have it.")
    return {point: anatomy.sites[point] for point in points}


def _slices_of(model: nn.Module, path: str) -> Slices | None:
    if not is_split(model):
        return None
    first_path = next(name for name, module in model.named_modules() if module is model.get_submodule(path))
    slices = anatomy_of(model).module_slices.get(first_path, "it was not seen to run on text alone")
    if isinstance(slices, str):
        raise ValueError(f"The output of {path} cannot be had whole in a model that is split over ranks: {slices}.")
    return slices
