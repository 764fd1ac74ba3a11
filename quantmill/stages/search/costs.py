"""What each option costs in error, in bytes and in arithmetic."""

from collections import Counter, defaultdict
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir
import torch

from quantmill.backends import backend_of
from quantmill.backends.qdq.containers import container
from quantmill.data import Batch, Samples, first
from quantmill.executor import TorchExecutor
from quantmill.graph.analysis.operands import stored_size, stored_weight, weight_indices
from quantmill.graph.editor import operand
from quantmill.graph.nodes import name_of
from quantmill.quantization import OperationQuantizationConfig, State
from quantmill.settings import Target
from quantmill.stages.attribution import port_errors
from quantmill.stages.hooks import run_with_hook
from quantmill.stages.refine.layers import layers_of
from quantmill.stages.search.saturation_error import saturation_factors
from quantmill.stages.search.space import START, Space, is_junction, weight_policy
from quantmill.stages.verify.saturation import can_saturate

_FLOAT_BITS = 32
_MIN_ERROR = 1e-15


def errors(
    space: Space, target: Target, samples: Samples, device: torch.device | str, *, on_this_processor: bool = False
) -> np.ndarray:
    quantizes_block_inputs = backend_of(target).quantizes_block_inputs(on_this_processor)
    by_plan = port_errors(list(space.plans.values()), samples, device, quantizes_block_inputs=quantizes_block_inputs)
    for plan, by_port in zip(space.plans.values(), by_plan, strict=True):
        if on_this_processor and can_saturate(plan, target):
            factors = saturation_factors(plan, samples, device)
            by_port |= {port: by_port[port] * factors[port] for port in factors.keys() & by_port.keys()}
    found = dict(zip(space.plans, by_plan, strict=True))
    rounding = [sum(found[item.option].get(port, 0.0) for port in item.ports) for item in space.junctions]
    shared = {
        option: {port.config.id for ports in plan.groups().values() if is_junction(ports) for port in ports}
        for option, plan in space.plans.items()
    }

    def own(name: str, option: str) -> float:
        """Its weights, and the inputs that it quantizes for itself alone."""
        operation = space.operation(name, option)
        if operation is None:
            return _MIN_ERROR
        ports = [config.id for config in operation.inputs if config.id not in shared[option]]
        return sum((found[option].get(port, 0.0) for port in ports), _MIN_ERROR)

    return space.costs((own(*pick) for pick in space.picks), rounding)


def weight_counts(space: Space) -> dict[str, float]:
    """Return how many weights each layer has. Those that several layers share are divided among them."""
    weights = {name: _stored_weights(node) for name, node in space.layers.items()}
    users = Counter(value for values in weights.values() for value in values)
    return {name: sum(stored_size([value]) / users[value] for value in values) for name, values in weights.items()}


def sizes(space: Space) -> np.ndarray:
    """In bytes, of the weights and their scales."""
    counts = weight_counts(space)

    def own(name: str, option: str) -> float:
        operation = space.operation(name, option)
        if operation is None or (policy := weight_policy(operation)) is None:
            return counts.get(name, 0) * _FLOAT_BITS / 8
        bits, scale = container(policy).bitwidth, operation.inputs[weight_indices(operation.node)[0]].encoding()[0]
        return (counts[name] * bits + scale.numel() * (_FLOAT_BITS + bits)) / 8

    return space.costs(own(*pick) for pick in space.picks)


def _stored_weights(node: ir.Node) -> list[ir.Value]:
    return [value for index in weight_indices(node) if (value := stored_weight(operand(node, index))) is not None]


class Work:
    """What one sample takes: each layer's multiply-adds, and the elements that cross each junction."""

    def __init__(self, space: Space, samples: Samples, device: torch.device | str) -> None:
        start, elements = space.plans[START], defaultdict[str, int](int)
        layers = {name_of(layer.node.outputs[0]): layer for layer in layers_of(start)}

        def count(name: str, tensor: torch.Tensor, batch: Batch) -> None:
            elements[name] += tensor.numel()

        names = {*layers, *(junction.tensor for junction in space.junctions)}
        run_with_hook(TorchExecutor(start.model, device), names, first(samples, 1), "Measuring sizes", count)
        self.products: Mapping[str, int] = {
            name_of(layer.node): elements[name] * layer.row_length for name, layer in layers.items()
        }
        self.elements = [elements[junction.tensor] for junction in space.junctions]

    def bit_operations(self, space: Space) -> np.ndarray:
        """Stands in for time where the target's runtime is not available."""
        own = (self.products.get(name, 0) * _bits(space.operation(name, option)) for name, option in space.picks)
        return space.costs(own, converting=(count * _FLOAT_BITS**2 for count in self.elements))


def _bits(operation: OperationQuantizationConfig | None) -> int:
    policy = weight_policy(operation)
    if operation is None or policy is None or operation.inputs[0].state is State.FP32:
        return _FLOAT_BITS**2
    return policy.bits * operation.inputs[0].policy.bits
