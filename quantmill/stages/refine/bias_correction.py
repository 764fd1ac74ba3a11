"""`refine=bias_correction`: subtracts the mean error of the quantized weights from each bias (Nagel et al. 2019).

The activations' mean error is left alone: it is mostly a few clipped values, and a bias would spread it to all.
"""

from collections import defaultdict

import onnx_ir as ir
import torch

from quantmill.data import Batch, Samples, first
from quantmill.executor import TorchExecutor
from quantmill.graph.editor import input_at, is_op, only_consumer
from quantmill.graph.nodes import name_of
from quantmill.quantization import Plan
from quantmill.settings.methods import REFINEMENTS
from quantmill.stages.hooks import run_with_hook
from quantmill.stages.refine.context import CannotPay, RefineContext
from quantmill.stages.refine.layers import Layer, layers_of

_SAMPLES = 24
_ROWS_PER_BATCH = 1024
_LONG_ROW = 32


@REFINEMENTS.register("bias_correction", order=70)
def bias_correction(plan: Plan, context: RefineContext) -> Plan | None:
    biases = {layer: found for layer in layers_of(plan) if (found := bias_of(layer)) is not None}
    if context.is_auto and biases and all(_is_compensated(plan, layer) for layer in biases):
        raise CannotPay
    for layer, mean in _mean_inputs(
        plan, list(biases), first(context.data.calibration, _SAMPLES), context.device
    ).items():
        weight, bias = plan.variable(layer.weight), plan.variable(biases[layer])
        assert weight.stored_value is not None
        errors = weight.stored_value - layer.config.fake_quantize(weight.value)
        lost = layer.blocks(errors).flatten(2) @ mean[:, :, None]
        plan.tuned[bias.name] = bias.value + lost.reshape(bias.value.shape).nan_to_num(0, 0, 0)
    return plan if biases else None


def _is_compensated(plan: Plan, layer: Layer) -> bool:
    """GPTQ removes the mean error too, if the steps are fine and the layer is not depthwise."""
    is_fine = layer.config.policy.qmax >= 63 and (layer.row_length >= _LONG_ROW or layer.groups == 1)
    return layer.weight.name in plan.tuned and is_fine


def bias_of(layer: Layer) -> ir.Value | None:
    """A MatMul's bias is the constant of the Add that follows it."""
    candidates, consumer = [input_at(layer.node, 2)], only_consumer(layer.node.outputs[0])
    if layer.node.op_type == "MatMul" and consumer is not None and is_op(consumer, "Add"):
        candidates = list(consumer.inputs)
    for value in candidates:
        if value is not None and value.const_value is not None and only_consumer(value) is not None:
            shape = value.const_value.shape.numpy()
            return value if shape[-1:] == (layer.outputs,) and value.const_value.size == layer.outputs else None
    return None


def _mean_inputs(
    plan: Plan, layers: list[Layer], samples: Samples, device: torch.device | str
) -> dict[Layer, torch.Tensor]:
    """Return each layer's mean input row."""
    consumers = defaultdict(list)
    for layer in layers:
        consumers[name_of(layer.input)].append(layer)
    sums: dict[Layer, torch.Tensor] = {}
    counts: dict[Layer, int] = defaultdict(int)

    def accumulate(name: str, tensor: torch.Tensor, batch: Batch) -> None:
        for layer in consumers[name]:
            rows = layer.sample_rows(layer.unmasked(tensor, batch), _ROWS_PER_BATCH)
            sums[layer] = sums.get(layer, 0) + rows.sum(1).cpu()
            counts[layer] += rows.shape[1]

    run_with_hook(TorchExecutor(plan, device), consumers.keys(), samples, "Measuring mean errors", accumulate)
    return {layer: total / counts[layer] for layer, total in sums.items()}
