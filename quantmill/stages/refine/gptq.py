"""GPTQ (Frantar et al. 2023): quantizes each layer's weights for the least output error on its real inputs."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import onnx_ir as ir
import torch
from torch.nn import functional

from quantmill.data import Batch, Samples
from quantmill.executor import TorchExecutor
from quantmill.graph.nodes import name_of
from quantmill.numerics import along
from quantmill.ops.onednn import product
from quantmill.progress import track
from quantmill.quantization import Plan
from quantmill.settings.methods import REFINEMENTS
from quantmill.stages.hooks import enough_for, run_with_hook
from quantmill.stages.refine.context import RefineContext
from quantmill.stages.refine.gptq_solver import DAMPING_FOR_FEW_ROWS, MIN_DAMPING, compensated, on_grid
from quantmill.stages.refine.layers import Layer, layers_of

# A wider layer is cut into independent parts, so that time and memory grow with its width and not its square.
_MAX_PART_WIDTH = 768
_ROWS_PER_INPUT = 6
_MIN_ROWS = 2048
_ROWS_TO_DRAW_FROM = 12288
_BYTES_PER_PASS = 600e6


@dataclass
class _Hessians:
    sums: torch.Tensor | float = 0.0
    rows: int = 0


@REFINEMENTS.register("gptq", order=60)
def gptq(plan: Plan, context: RefineContext) -> Plan | None:
    return apply_gptq(plan, context.data.calibration, context.device)


@torch.no_grad()
def apply_gptq(
    plan: Plan, samples: Samples, device: torch.device | str, only: Collection[ir.Value] | None = None
) -> Plan | None:
    """Return a copy with tuned weights, all or `only` some, or None if no layer fits."""
    plan = plan.copy()
    # A weight that several layers share is tuned for the last.
    layers = list({layer.weight: layer for layer in layers_of(plan) if only is None or layer.weight in only}.values())
    axes = {name_of(layer.input): layer.channel_axis for layer in layers}
    samples = enough_for(TorchExecutor(plan, device), axes, samples, _ROWS_TO_DRAW_FROM)
    for some in _within_memory(layers):
        hessians = _collect(plan, some, samples, device)
        for layer in track(some, "GPTQ", len(some)):
            found = hessians[_key(layer)]
            if isinstance(found.sums, torch.Tensor) and found.sums.isfinite().all():
                plan.tuned[name_of(layer.weight)] = _tuned(plan, layer, found.sums, found.rows)
    return plan if layers else None


def _key(layer: Layer) -> object:
    """Matrix products that read the same tensor share its Hessian."""
    return layer if layer.node.op_type == "Conv" else layer.input


def _parts(inputs: int) -> tuple[int, int]:
    count = math.ceil(inputs / _MAX_PART_WIDTH)
    return count, math.ceil(inputs / count)


def _cut(matrices: torch.Tensor, fill: float = 0) -> torch.Tensor:
    """From groups x rows x inputs to (groups x parts) x inputs of a part x rows."""
    count, width = _parts(matrices.shape[-1])
    padded = functional.pad(matrices, (0, count * width - matrices.shape[-1]), value=fill)
    return padded.mT.reshape(len(matrices) * count, width, -1)


def _within_memory(layers: list[Layer]) -> Iterator[list[Layer]]:
    some: list[Layer] = []
    sizes: dict[object, int] = {}
    for layer in layers:
        count, width = _parts(layer.row_length)
        some.append(layer)
        sizes[_key(layer)] = 4 * layer.groups * count * width**2
        if layer is layers[-1] or sum(sizes.values()) > _BYTES_PER_PASS:
            yield some
            some, sizes = [], {}


def _collect(plan: Plan, layers: list[Layer], samples: Samples, device: torch.device | str) -> dict[object, _Hessians]:
    consumers = defaultdict(list)
    for layer in {_key(layer): layer for layer in layers}.values():
        rows = max(_MIN_ROWS, _ROWS_PER_INPUT * _parts(layer.row_length)[1])
        consumers[name_of(layer.input)].append((layer, rows / len(samples)))
    hessians: dict[object, _Hessians] = defaultdict(_Hessians)

    def accumulate(name: str, tensor: torch.Tensor, batch: Batch) -> None:
        for layer, rows_per_sample in consumers[name]:
            columns = _cut(layer.sample_rows(layer.unmasked(tensor, batch), math.ceil(rows_per_sample * batch.count)))
            found = hessians[_key(layer)]
            found.sums += _outer_products(columns)
            found.rows += columns.shape[-1]

    run_with_hook(TorchExecutor(plan, device), consumers.keys(), samples, "Collecting Hessians", accumulate)
    return hessians


def _outer_products(columns: torch.Tensor) -> torch.Tensor:
    if columns.shape[1] < _MAX_PART_WIDTH // 4:  # As in a depthwise Conv: many small problems.
        return columns @ columns.mT
    return torch.stack([product(part, part.T) for part in columns.contiguous()])


def _tuned(plan: Plan, layer: Layer, hessians: torch.Tensor, rows: int) -> torch.Tensor:
    weight, policy = plan.variable(layer.weight).value, layer.config.policy
    matrices = layer.blocks(weight.to(hessians.device)).flatten(2)
    groups, outputs, inputs = matrices.shape
    scales, zero_points = (_by_input(layer, part.to(hessians.device), weight) for part in layer.config.encoding())
    problems = torch.arange(len(scales), device=hessians.device)
    flat = policy.elementwise()

    def fake_quantize(column: torch.Tensor, which: torch.Tensor) -> torch.Tensor:
        place = (slice(None), 0) if policy.block_size is None else (problems, which)
        return on_grid(column, scales[place], zero_points[place], flat)

    damping = MIN_DAMPING + DAMPING_FOR_FEW_ROWS * hessians.shape[-1] / rows
    bounds = [_cut(layer.blocks(side).flatten(2)) for side in _pair_bounds(layer, weight.to(hessians.device))]
    moved = compensated(_cut(matrices), hessians, damping, fake_quantize, bounds)
    tuned = layer.from_blocks(moved.reshape(groups, -1, outputs)[:, :inputs].mT, weight).contiguous().cpu()
    if plan.model.is_large and policy.symmetric and policy.qmax < 128:
        return layer.config.fake_quantize(tuned).bfloat16()  # Half the size, with the same quantized values.
    return tuned


def _pair_bounds(layer: Layer, weight: torch.Tensor) -> list[torch.Tensor]:
    """Clipping inside GPTQ is compensated like any other error. The quantizer's own, afterwards, would not be."""
    policy = layer.config.policy
    if policy.pairs is None:
        return []
    scale = along(layer.config.encoding()[0], weight, policy)
    return [side.mul_(scale) for side in policy.pairs.bounds(weight / scale)]


def _by_input(layer: Layer, values: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Lay scales or zero points out as `_cut` does the weight. Without blocks, one input stands for all."""
    matrices = layer.blocks(along(values, weight.to(values.device), layer.config.policy).expand(weight.shape))
    if layer.config.policy.block_size is not None:
        return _cut(matrices.flatten(2), fill=1)
    return matrices[:, None, :, 0, 0].repeat_interleave(_parts(layer.row_length)[0], 0)
