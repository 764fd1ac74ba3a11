"""What saturation adds to each layer's error, on an x86 processor without VNNI. No simulation shows it."""

from collections import defaultdict

import torch

from quantmill.data import Batch, Samples, first
from quantmill.executor import TorchExecutor
from quantmill.graph.nodes import name_of
from quantmill.numerics import SAFE_PAIR_SUM, extremes, quantize, scale_from_range
from quantmill.quantization import Plan
from quantmill.stages.hooks import run_with_hook
from quantmill.stages.refine.layers import Layer, layers_of
from quantmill.stages.verify.saturation import may_overflow

_SAMPLES, _ROWS_PER_BATCH = 8, 256
_INT16 = torch.iinfo(torch.int16)


def saturation_factors(plan: Plan, samples: Samples, device: torch.device | str) -> dict[str, float]:
    """Return, by the id of a weight's config, how many times its quantization error grows."""
    consumers = defaultdict(list)
    for layer in layers_of(plan):
        if may_overflow(layer.operation) and not layer.operation.inputs[0].policy.signed:
            consumers[name_of(layer.input)].append(layer)
    sums: dict[str, torch.Tensor] = defaultdict(lambda: torch.zeros(2))

    def see(name: str, tensor: torch.Tensor, batch: Batch) -> None:
        for layer in consumers[name]:
            sums[layer.operation.inputs[1].id] += _errors(plan, layer, tensor.cpu(), batch)

    run_with_hook(TorchExecutor(plan, device), consumers.keys(), first(samples, _SAMPLES), "Measuring saturation", see)
    return {id: 1 + float(saturation / rounding) for id, (saturation, rounding) in sums.items() if rounding > 0}


def _errors(plan: Plan, layer: Layer, tensor: torch.Tensor, batch: Batch) -> torch.Tensor:
    """Return the squared errors of saturation and of weight quantization, on some rows of the input."""
    reads, weight = layer.operation.inputs[0], plan.variable(layer.weight)
    policy, stored = reads.policy, weight.stored_value
    assert stored is not None
    scale, zero_point = scale_from_range(*extremes(tensor, policy), policy) if policy.dynamic else reads.encoding()
    rows = layer.sample_rows(layer.unmasked(tensor, batch), _ROWS_PER_BATCH)
    lost = layer.blocks(layer.config.fake_quantize(weight.value) - stored).flatten(2)

    quantized = layer.blocks(quantize(weight.value, *layer.config.encoding(), layer.config.policy))
    pairs = _in_pairs(quantized)
    inputs = _in_pairs(quantize(rows, scale, zero_point, policy).unflatten(-1, quantized.shape[2:]))
    group, output, place = (pairs.sum(-1).abs() > SAFE_PAIR_SUM).nonzero(as_tuple=True)
    products = (inputs[group, :, place] * pairs[group, output, place, None]).sum(-1)
    cut = products.new_zeros(layer.outputs, rows.shape[1])
    cut.index_add_(0, group * quantized.shape[1] + output, products - products.clamp(_INT16.min, _INT16.max))
    cut *= scale * layer.config.encoding()[0].reshape(-1, 1)
    return torch.stack([cut.square().sum(), (rows @ lost.mT).square().sum()])


def _in_pairs(tensor: torch.Tensor) -> torch.Tensor:
    """From channels x taps to the kernel's order, taps x channels, in which neighbours are summed in 16 bits."""
    flat = tensor.mT.flatten(-2)
    return torch.nn.functional.pad(flat, (0, flat.shape[-1] % 2)).unflatten(-1, (-1, 2))
