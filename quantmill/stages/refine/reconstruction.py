"""Layer-wise reconstruction: fits each layer in turn to its float output, on the inputs of the quantized model.

So a layer compensates for the errors of those before it, as well as for its own (Li et al. 2025).
"""

import math
from collections import Counter
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import torch

from quantmill.data import Samples, first
from quantmill.errors import InputError
from quantmill.executor import TorchExecutor
from quantmill.graph.analysis.selections import holding
from quantmill.graph.editor import attribute, is_op, only_consumer
from quantmill.graph.nodes import name_of
from quantmill.progress import track
from quantmill.quantization import Plan
from quantmill.settings.methods import REFINEMENTS
from quantmill.stages.biases import make_room_for_biases
from quantmill.stages.blocks import STUDENT, TEACHER, Block, Streams, activation_cache, find_blocks
from quantmill.stages.hooks import rows_in_a_sample
from quantmill.stages.refine.bias_correction import bias_of
from quantmill.stages.refine.context import RefineContext
from quantmill.stages.refine.fisher import Fishers
from quantmill.stages.refine.layers import Layer, layers_of
from quantmill.stages.refine.regression import Moments, fit_layer
from quantmill.stages.rng import repeatable

_MAX_ROW_LENGTH = 6144  # A layer's moments take the square of this, and solving them its cube.
_MAX_WEIGHTS = 1 << 23  # GPTQ at several scales holds about thirty copies.
_MIN_SAMPLES, _USUAL_SAMPLES, _MAX_SAMPLES, _SAMPLES_FOR_HEADS = 32, 128, 1024, 128
_MIN_ROWS_PER_INPUT, _ROWS_PER_INPUT = 4, 8
_MIN_ROWS = 8192
_CACHE_BYTES = 1 << 30
_MAX_STREAM_BYTES = 1 << 31  # The cache holds three streams, and spills to disk.


@REFINEMENTS.register("reconstruction", order=80)
def reconstruction(plan: Plan, context: RefineContext) -> Plan | None:
    if context.is_auto and not (context.settings.tries_reconstruction and needs_reconstruction(plan, context.data.fit)):
        return None
    try:
        return reconstruct_layers(plan, context.data.fit, context.device)
    except InputError as error:  # It alone reads the later samples, and needs room on a disk.
        if not context.is_auto:
            raise
        context.warnings.append(f"Reconstruction was left out. {error}")
        return None


def needs_reconstruction(plan: Plan, samples: Samples) -> bool:
    """It pays where weights are the coarser side. Quantizing activations adds noise, which no linear fit takes out."""
    return len(samples) >= _MIN_SAMPLES and not plan.model.is_large and any(map(_has_coarse_weights, _fitting(plan)))


def _has_coarse_weights(layer: Layer) -> bool:
    activation = layer.operation.inputs[0]
    return layer.config.policy.bits < min(8, activation.policy.bits if activation.scale is not None else 8)


@torch.no_grad()
def reconstruct_layers(plan: Plan, samples: Samples, device: torch.device | str) -> Plan | None:
    """Return a copy with tuned weights, weight scales and biases, or None if no layer fits."""
    plan = plan.copy()
    layers = {layer.node: layer for layer in _fitting(plan)}
    if not layers:
        return None
    with activation_cache(_CACHE_BYTES) as cache, repeatable(device):
        streams, blocks = Streams(TorchExecutor(plan, device), cache), find_blocks(plan)
        drawn, heads = _draw(streams, list(layers.values()), samples)
        # A gradient tells less than a sample's activations do, so it takes more samples.
        count = min(_MAX_SAMPLES, 2 * sum(batch.count for batch in streams.batches))
        fishers = Fishers(streams.executor, [layer for layer in drawn if layer not in heads], first(samples, count))
        for block in track(blocks, "Reconstructing layers", len(blocks)):
            for layer in (layers[node] for node in block.nodes if node in layers):
                fit_layer(plan, layer, _measure(streams, layer, block, drawn[layer]), fishers.take(layer))
            if block is not blocks[-1]:
                streams.run_teacher(replace(block, outputs=()))
                streams.move_past(block)
    make_room_for_biases(plan)
    return plan


def _fitting(plan: Plan) -> list[Layer]:
    layers = layers_of(plan)
    consumers, graph = Counter(layer.config for layer in layers), plan.model.ir.graph
    return [layer for layer in layers if consumers[layer.config] == 1 and layer.node.graph is graph and _fits(layer)]


def _fits(layer: Layer) -> bool:
    is_plain = attribute(layer.node, "alpha", 1) == attribute(layer.node, "beta", 1) == 1
    is_own = only_consumer(layer.weight) is not None and layer.config.policy.block_size is None
    return is_plain and is_own and layer.row_length <= _MAX_ROW_LENGTH and math.prod(layer.shape) <= _MAX_WEIGHTS


def _draw(streams: Streams, layers: list[Layer], samples: Samples) -> tuple[dict[Layer, range], set[Layer]]:
    """Put enough samples in the streams, and return the batches that each layer is fitted on, and the heads.

    Layers overfit the calibration set, which hides their errors from the next. So a head, which reads one row a
    sample and comes last, gets samples that no other layer saw.
    """
    axes = {name_of(layer.input): layer.channel_axis for layer in layers}
    counts = dict(rows_in_a_sample(streams.executor, axes, samples))
    rows = {layer: count for layer in layers if (count := counts.get(name_of(layer.input), 1)) > 1}
    needs = (_MIN_ROWS_PER_INPUT * layer.row_length / count for layer, count in rows.items())
    wanted = max(_USUAL_SAMPLES, math.ceil(max(needs, default=_MAX_SAMPLES)))
    sample_bytes = max((4 * count * layer.inputs for layer, count in rows.items()), default=1)
    limit = min(_MAX_SAMPLES, max(_MIN_SAMPLES, int(_MAX_STREAM_BYTES / sample_bytes)))
    total = min(len(samples), limit, wanted + _SAMPLES_FOR_HEADS * (len(rows) < len(layers)))
    aside = min(_SAMPLES_FOR_HEADS, total // 4) if 0 < len(rows) < len(layers) else 0
    common = streams.add(first(samples, total - aside).batches())
    fresh = streams.add(samples.take(np.arange(total - aside, total)).batches()) if aside else common
    return {layer: common if layer in rows else fresh for layer in layers}, set(layers) - rows.keys()


def _skip(layer: Layer, block: Block) -> ir.Value | None:
    """Return what a residual Add joins to the layer's result. The layer can compensate for its error too."""
    result, bias = layer.node.outputs[0], bias_of(layer)
    add = only_consumer(result)
    if add is not None and bias is not None and bias in add.inputs:
        result, add = add.outputs[0], only_consumer(add.outputs[0])
    if add is None or add not in block.nodes or not is_op(add, "Add"):
        return None
    return next((value for value in add.inputs if value and value is not result and not value.is_initializer()), None)


def _measure(streams: Streams, layer: Layer, block: Block, drawn: range) -> Moments:
    skip = _skip(layer, block)
    executor, names = streams.executor, [name_of(value) for value in (layer.input, skip) if value is not None]
    stored = executor.plan.variable(layer.weight).stored_value
    assert stored is not None
    weights = layer.blocks(stored.to(executor.device)).flatten(2).mT
    samples = sum(streams.batches[index].count for index in drawn)
    rows_per_sample = max(_MIN_ROWS, _ROWS_PER_INPUT * layer.row_length) / samples
    moments = Moments()
    for index in drawn:
        batch = streams.batches[index]
        exact = executor.run(streams.cache[TEACHER, index], [*names, *block.held], quantized=False)
        actual = executor.run(holding(streams.cache[STUDENT, index], exact, block.held), names)
        # What is made from a shape alone lies on the host.
        exact, actual = ({name: side[name].to(executor.device) for name in names} for side in (exact, actual))
        ideal, given = exact[names[0]], layer.operation.inputs[0].fake_quantize(actual[names[0]])
        if ideal.shape != given.shape or not given.numel():  # As after a threshold, which quantization may have moved.
            continue
        count, lost = layer.row_count(given), layer.unmasked(ideal - given, batch)
        given = layer.unmasked(given, batch)
        places = torch.randperm(layer.row_count(given))[: math.ceil(rows_per_sample * batch.count)]
        residuals = layer.rows_at(lost, places) @ weights
        if skip is not None and _is_like_output(layer, exact[names[1]], actual[names[1]], count):
            residuals += layer.output_rows_at(layer.unmasked(exact[names[1]] - actual[names[1]], batch), places)
        moments.add(layer.rows_at(given, places), residuals)
    return moments


def _is_like_output(layer: Layer, exact: torch.Tensor, actual: torch.Tensor, rows: int) -> bool:
    """Whether the Add broadcasts neither side."""
    if exact.shape != actual.shape or exact.numel() != rows * layer.outputs or exact.ndim < 2:
        return False
    return exact.shape[layer.channel_axis] == layer.outputs
