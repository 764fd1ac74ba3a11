"""Outlier split, as in LLM.int8 (Dettmers et al. 2022): a few outlier channels are multiplied in float.

It is for layers that SmoothQuant cannot help because they share their weight, such as a tied output layer.
"""

from collections.abc import Mapping

import numpy as np
import torch

from quantmill.graph import PreparedModel, clone_model
from quantmill.graph.editor import Editor, only_consumer, operand
from quantmill.graph.nodes import name_of
from quantmill.quantization import Plan, State
from quantmill.settings.methods import REFINEMENTS
from quantmill.stages.calibration.peaks import Peaks
from quantmill.stages.refine.context import RefineContext
from quantmill.stages.refine.layers import Layer, layers_of
from quantmill.stages.refine.rescaler import Divided

_MAX_OUTLIER_SHARE = 1 / 64  # Their weights are stored again in float, which adds a sixteenth to the layer's size.
_MIN_NARROWING = 4.0
_CLOSE_ENOUGH = 1.25


@REFINEMENTS.register("bypass", "outlier_split", order=10)
def outlier_split(plan: Plan, context: RefineContext) -> Plan | None:
    split = split_outliers(plan, context.statistics.peaks)
    return None if split is None else context.recalibrate(plan, *split)


def split_outliers(plan: Plan, peaks: Mapping[str, Peaks]) -> tuple[PreparedModel, dict[str, Divided]] | None:
    """Return a model that computes the same, and its layers' new inputs, or None if no layer would gain."""
    found = {}
    for layer in filter(_fits, layers_of(plan)):
        seen = peaks.get(name_of(layer.input))
        if seen is None or seen.values.shape[2] != layer.inputs or not layer.is_on_axis(layer.input, seen.axis):
            continue
        if len(channels := _outliers(seen.values.amax((0, 1)))):
            found[layer] = channels
    return with_outliers_apart(plan, found) if found else None


def with_outliers_apart(plan: Plan, found: Mapping[Layer, np.ndarray]) -> tuple[PreparedModel, dict[str, Divided]]:
    editor, divided = Editor(clone_model(plan.model.ir)), {}
    nodes = {node.name: node for node in editor.model.graph.all_nodes()}
    for layer, channels in found.items():
        node, name = nodes[layer.node.name], name_of(layer.node)
        source, others = operand(node, 0), np.ones(layer.inputs, np.float32)
        others[channels] = 0
        rows = layer.blocks(plan.variable(layer.weight).value)[0, :, channels, 0].T.contiguous().numpy()
        picked = editor.before(node, "Gather", [source, editor.constant(f"{name}_outliers", channels)], axis=-1)
        # An Einsum, since dispatch would take a MatMul for one more layer to quantize.
        side = editor.before(node, "Einsum", [picked, editor.constant(f"{name}_rows", rows)], equation="...i,io->...o")
        rest = editor.before(node, "Mul", [source, editor.constant(f"{name}_others", others)])
        rest.type, rest.shape = source.type, source.shape
        node.replace_input_with(0, rest)
        divided[name_of(rest)] = Divided(name_of(source), -1, 1 / torch.from_numpy(others))
        editor.append(node.outputs[0], "Add", [side])
    return PreparedModel(editor.model, plan.model.notes), divided


def _fits(layer: Layer) -> bool:
    quantizes_only_input = layer.operation.inputs[0].rounds and layer.operation.outputs[0].state is State.FP32
    return layer.node.op_type != "Conv" and quantizes_only_input and only_consumer(layer.weight) is not layer.node


def _outliers(sizes: torch.Tensor) -> np.ndarray:
    """Return the fewest channels without which the range is about as narrow as it can be made."""
    ranked = sizes.sort(descending=True)
    narrowest = ranked.values[int(len(sizes) * _MAX_OUTLIER_SHARE)]
    is_worth_it = ranked.values[0] > _MIN_NARROWING * narrowest
    return ranked.indices[is_worth_it & (ranked.values > _CLOSE_ENOUGH * narrowest)].sort().values.numpy()
