"""Give `head_output` its sites, and check them on the model's numbers when that variable is first asked for."""

from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..transfers import to_device
from ..variables.names import V
from ..variables.variable import Point
from .parallel import from_all, is_split
from .rounding import agree, tolerance
from .running import is_out_of_memory
from .sites import Anatomy, HeadOutputs, ModuleOutput, NotFoundError, Sites
from .slices import Slices
from .trials import made_up_tokens, run_tapped

_NEEDED = (V.ATTN_WEIGHTED_VALUES, V.ATTN_RESIDUAL)


def propose_head_outputs(anatomy: Anatomy) -> None:
    """From what is known of attention, without running the model."""
    for layer in range(len(anatomy.blocks)):
        point, (weighted, residual) = Point(V.HEAD_OUTPUT, layer), (Point(variable, layer) for variable in _NEEDED)
        if lacking := [needed for needed in (weighted, residual) if needed not in anatomy.sites]:
            anatomy.refuse(point, anatomy.reasons[lacking[0]])
        elif (writer := anatomy.projections[residual]).fault:
            anatomy.refuse(point, f"between attention's heads and the stream, {writer.fault}")
        else:
            (heads, size), slices = anatomy.widths[weighted], anatomy.sites[weighted].slices
            first = 0 if slices is None or slices.axis is None else sum(slices.sizes[: dist.get_rank()])
            anatomy.sites[point] = HeadOutputs(
                writer.paths[0], writer.norm, heads, size, first, slices=slices and Slices()
            )
            anatomy.widths[point] = (heads, *anatomy.widths[residual])
    if not anatomy.blocks:
        anatomy.refuse(Point(V.HEAD_OUTPUT), anatomy.why_missing(V.ATTN_WEIGHTED_VALUES))


def check_head_outputs(model: nn.Module, anatomy: Anatomy) -> None:
    """It costs one tiny pass, and another if attention's output is scaled."""
    sites = {point: site for point, site in anatomy.sites.items() if isinstance(site, HeadOutputs)}
    try:
        scales = _scales(model, anatomy, sites)
        sites = {point: replace(site, scale=scales.get(point, 1.0)) for point, site in sites.items()}
        faults = _faults(model, anatomy, sites) if sites else {}
    except Exception as error:
        if is_out_of_memory(error):
            raise
        faults = dict.fromkeys(sites, str(error) if isinstance(error, NotFoundError) else f"it raised {error!r}")
    if is_split(model):
        faults = {point: fault for own in from_all(faults) for point, fault in own.items()}
    # Other threads may be going through the old dicts.
    anatomy.reasons = anatomy.reasons | {point: f"failed the check: {fault}" for point, fault in faults.items()}
    anatomy.sites = {point: site for point, site in (anatomy.sites | sites).items() if point not in faults}


def _scales(model: nn.Module, anatomy: Anatomy, sites: dict[Point, HeadOutputs]) -> dict[Point, float]:
    """What the model multiplies attention's output by: a one is put in, and read where it reaches the stream."""
    tapped: Sites = {}
    for point, site in sites.items():
        if anatomy.projections[residual := Point(V.ATTN_RESIDUAL, point.layer)].is_scaled:
            # Any point that has the stream's shape serves as a name for that module's output.
            tapped[Point(V.POST_ATTN, point.layer)] = ModuleOutput(site.norm or site.path)
            tapped[residual] = anatomy.sites[residual]
    scales = {}

    def visit(point: Point, x: Tensor) -> Tensor:
        if point.variable == V.POST_ATTN:
            return torch.ones_like(x)
        scales[Point(V.HEAD_OUTPUT, point.layer)] = float(x.flatten()[0])
        return x

    if tapped:
        run_tapped(model, made_up_tokens(model, 1, 3), tapped, visit)
    if not all(scales.values()):
        raise NotFoundError("attention's output is multiplied by zero")
    return scales


def _faults(model: nn.Module, anatomy: Anatomy, sites: dict[Point, HeadOutputs]) -> dict[Point, str]:
    """Each row silences another half of the heads, so that any two heads are told apart in some row."""
    bits = torch.arange(max(site.heads for site in sites.values()).bit_length(), device="cpu")
    faults, sums = {}, {}

    def is_silent(x: Tensor) -> Tensor:
        has_bit = (torch.arange(x.shape[1], device="cpu") >> bits[:, None]) % 2 == 1
        return to_device(torch.cat([has_bit, ~has_bit]), x.device)[..., None, None]

    def visit(point: Point, x: Tensor) -> Tensor:
        own = Point(V.HEAD_OUTPUT, point.layer)
        if point.variable == V.ATTN_WEIGHTED_VALUES:
            return x.masked_fill(is_silent(x), 0)
        if point == own:
            sums[own] = x.float().sum(1).cpu()
            if x.where(is_silent(x), 0).any():
                faults[own] = "the output projection does not get the heads side by side"
        else:
            residual = x.float().cpu()
            bias = (residual - sums[own]).mean((0, 1))
            if not agree(sums[own] + bias, residual, tolerance(model)):
                faults.setdefault(own, "the heads and a bias do not sum to what attention adds")
        return x

    needed = (Point(variable, point.layer) for point in sites for variable in _NEEDED)
    run_tapped(model, made_up_tokens(model, 2 * len(bits), 3), {p: anatomy.sites[p] for p in needed} | sites, visit)
    return faults
