"""Error attribution: what each quantizer adds to the outputs' error, from one float pass and its gradients.

Each quantizer is applied to the float model's own values, and its error is propagated to the outputs to first order.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import onnx_ir as ir
import torch

from quantmill.data import Samples
from quantmill.executor.gradient_executor import GradientExecutor
from quantmill.executor.runner import Compute
from quantmill.graph.analysis.compared_tensors import compared_names
from quantmill.graph.analysis.operands import permutation, stored_weight, weight_indices
from quantmill.graph.editor import is_op, operand
from quantmill.graph.nodes import name_of
from quantmill.quantization import OperationQuantizationConfig, Plan, State, TensorQuantizationConfig
from quantmill.stages.rng import repeatable
from quantmill.stages.sensitivity import probe, small_batches, tap

Errors = dict[str, float]  # By the id of a port's config: the relative squared error that it adds to the outputs.
_Trial = tuple[Errors, str, Callable[[], torch.Tensor]]  # Where to count it, and the tensor as that port leaves it.


@dataclass
class LayerError:
    name: str
    op_type: str
    weights: float = 0.0
    activations: float = 0.0
    tensors: dict[str, float] = field(default_factory=dict)


def layer_errors(plan: Plan, samples: Samples, device: torch.device | str = "cpu") -> list[LayerError]:
    """Return the ops that quantize something, the most harmful first. A fused activation counts with its layer."""
    (errors,), hosts = port_errors([plan], samples, device), fusions(plan)
    layers: dict[ir.Node, LayerError] = {}
    for node, value, config in plan.ports():
        if config.id in errors:
            owner, error, weight = hosts.get(node, node), errors[config.id], stored_weight(value)
            layer = layers.setdefault(owner, LayerError(name_of(owner), owner.op_type))
            layer.weights += error if weight else 0
            layer.activations += 0 if weight else error
            name = name_of(weight or value)
            layer.tensors[name] = layer.tensors.get(name, 0) + error
    return sorted(layers.values(), key=lambda layer: -layer.weights - layer.activations)


def fusions(plan: Plan) -> dict[ir.Node, ir.Node]:
    """Return, for each op that runs inside the kernel of the op before it, that op."""
    hosts = (item for item in plan.operations.values() if item.is_active and item.outputs[0].state is State.OVERLAPPED)
    return {consumer: host.node for host in hosts for consumer in host.node.outputs[0].consumers()}


def port_errors(
    plans: Sequence[Plan], samples: Samples, device: torch.device | str = "cpu", *, quantizes_block_inputs: bool = False
) -> list[Errors]:
    """The plans must share one model. A layer's weights are counted together, at the first of them.

    With `quantizes_block_inputs`, a layer with block-wise weights also quantizes its float input, to 8 bits.
    """
    executor, outputs = GradientExecutor(plans[0].model, device), compared_names(plans[0].model.ir)
    tracer, batches = _Tracer(plans, quantizes_block_inputs), 0
    with repeatable(executor.device):
        for batch in small_batches(samples, executor.plan.model):
            with torch.enable_grad():
                total = probe(executor.run_through(tracer.interceptor, batch.inputs, outputs), batch)
            if isinstance(total, torch.Tensor) and total.requires_grad:
                total.backward()
            tracer.count_unreached()
            batches += 1
    return [{id: error / batches for id, error in errors.items()} for errors in tracer.errors]


class _Tracer:
    def __init__(self, plans: Sequence[Plan], quantizes_block_inputs: bool) -> None:
        self.errors: list[Errors] = [defaultdict(float) for _ in plans]
        self._plans, self._quantizes_block_inputs = plans, quantizes_block_inputs
        self._waiting: dict[object, tuple[torch.Tensor, list[_Trial]]] = {}
        self._weights: dict[TensorQuantizationConfig, torch.Tensor] = {}

    def interceptor(self, node: ir.Node, inputs: list[Any], compute: Compute) -> Sequence[Any]:
        users = zip(self._plans, self.errors, strict=True)
        found = [(plan, errors, item) for plan, errors in users if (item := plan.operations.get(name_of(node)))]
        if not found:
            return compute(inputs)

        def quantizers(port: int, tensor: Any) -> list[_Trial]:
            configs = ((errors, [*operation][port]) for _, errors, operation in found)
            return [(errors, own.id, partial(own.fake_quantize, tensor)) for errors, own in configs if own.rounds]

        fed = [
            item if value is None or value.is_initializer() else self._hooked(node, item, quantizers(port, item))
            for port, (value, item) in enumerate(zip(node.inputs, inputs, strict=True))
        ]
        results = list(compute(fed))
        # A trial waits for the backward pass, and loads the weights itself.
        waiting = [item.new_empty(0) if port in weight_indices(node) else item for port, item in enumerate(inputs)]
        weight_trials: list[_Trial] = [
            (
                errors,
                operation.inputs[index].id,
                partial(self._with_quantized_weights, plan, operation, waiting, compute),
            )
            for plan, errors, operation in found
            for index in weight_indices(node)[:1]
            if operation.inputs[index].dominated_by.rounds
        ]
        if weight_trials:
            first = next(index for index, item in enumerate(results) if item is not None)
            results[first] = self._hooked(node, results[first], weight_trials)
        made = enumerate(results[: len(node.outputs)], len(inputs))
        return [self._hooked(node, item, quantizers(port, item)) for port, item in made]

    def count_unreached(self) -> None:
        """An op without a gradient is in the way: assume that the errors pass unchanged."""
        for key in list(self._waiting):
            self._count(key, False, None)

    def _hooked(self, node: ir.Node, tensor: Any, trials: list[_Trial]) -> Any:
        if not trials or tensor is None or not tensor.numel():
            return tensor
        key, hooked = object(), tap(tensor)
        self._waiting[key] = tensor.detach(), trials
        hooked.register_hook(partial(self._count, key, tensor.ndim > 3 or is_op(node, "Conv", "ConvTranspose")))
        return hooked

    @torch.no_grad()
    def _count(self, key: object, channels_first: bool, gradient: torch.Tensor | None) -> None:
        tensor, trials = self._waiting.pop(key)
        for errors, id, quantized in trials:
            error = (quantized() - tensor).nan_to_num_(0, 0, 0)
            if gradient is None:
                effects = error / tensor.nan_to_num(0, 0, 0).norm().clamp(min=1e-15)
            else:
                effects = _by_channel(error.mul_(gradient), channels_first)
            errors[id] += float(effects.nan_to_num(0, 0, 0).double().square().sum())

    def _with_quantized_weights(
        self, plan: Plan, operation: OperationQuantizationConfig, inputs: list[Any], compute: Compute
    ) -> torch.Tensor:
        node, fed = operation.node, list(inputs)
        for index, value in enumerate(node.inputs):
            if index in weight_indices(node):
                root = operation.inputs[index].dominated_by
                fed[index] = self._quantized_weight(plan, operand(node, index), root, inputs[index].device)
                if self._quantizes_block_inputs and root.policy.block_size:
                    fed[0] = _quantized_in_blocks(fed[0], root.policy.block_size)
            elif value is not None and value.name in plan.tuned:
                fed[index] = plan.tuned[name_of(value)].to(inputs[index])
        result: torch.Tensor = next(item for item in compute(fed) if item is not None)
        return result

    def _quantized_weight(
        self, plan: Plan, value: ir.Value, root: TensorQuantizationConfig, device: torch.device
    ) -> torch.Tensor:
        stored, transpose = stored_weight(value), value.producer()
        assert stored is not None
        if (weight := self._weights.get(root)) is None:
            weight = root.fake_quantize(plan.variable(stored).value.to(device))
            if plan.model.is_small:
                self._weights[root] = weight
        return weight if transpose is None else weight.permute(permutation(transpose, weight.ndim))


def _quantized_in_blocks(tensor: torch.Tensor, size: int) -> torch.Tensor:
    blocks = tensor.unflatten(-1, (-1, size))
    scale = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return ((blocks / scale).round() * scale).flatten(-2)


def _by_channel(effects: torch.Tensor, channels_first: bool) -> torch.Tensor:
    """Within a channel errors may add up, as clipping's do. Between channels they are taken to be independent."""
    if effects.ndim < 3:
        return effects
    return effects.sum(list(range(2, effects.ndim)) if channels_first else 1)
