"""A plan's estimated latency, for any choice of which of its integer ops compute in float instead."""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import torch

from quantmill.backends.kernel_costs import CONVERSION, POOLS, REORDER, TRANSPOSE, Processor, Shape, Work
from quantmill.executor import TorchExecutor
from quantmill.executor.runner import Compute
from quantmill.graph.editor import is_op, operand
from quantmill.quantization import Plan, State
from quantmill.stages.attribution import fusions
from quantmill.stages.refine.min_cut import Costs, Labelling
from quantmill.stages.rng import repeatable

_WINDOWED = ("Conv", *POOLS)  # Their integer kernels are channels-last, and their float ones are not.
# These run on a float Conv's blocks of channels.
_IN_BLOCKS = (*_WINDOWED, "Add", "Clip", "Concat", "HardSigmoid", "LeakyRelu", "Mul", "Relu", "Resize", "Sigmoid")
# The runtime moves a Transpose through these.
_IN_ANY_LAYOUT = (*_IN_BLOCKS, "Div", "Erf", "Gelu", "Pad", "PRelu", "Slice", "Softplus", "Split", "Sub", "Tanh")
# Ops between two domains cost more than when timed alone, as they also break up fusions.
_MIXING = 1.6


class _Call(NamedTuple):
    inputs: list[Shape]
    outputs: list[Shape]


class LatencyModel:
    """In `labelling`, a node is true if it computes in integers. Costs are nanoseconds on each processor."""

    def __init__(
        self, plan: Plan, feed: Mapping[str, Any], processors: Sequence[Processor], device: torch.device | str
    ) -> None:
        self._processors, self.labelling = processors, Labelling(len(processors))
        operations, calls_by_node = plan.operations.values(), _calls(plan, feed, device)
        self.integer_ops = {
            item.node: item for item in operations if item.reads_integers and item.node in calls_by_node
        }
        # A fused Relu or Clip goes with its layer, and the gate of a SiLU or a HardSwish with its Mul.
        self._hosts: dict[ir.Node | None, ir.Node] = {
            fused: host for fused, host in fusions(plan).items() if host in self.integer_ops
        }
        self._hosts |= {gate: node for node in self.integer_ops if (gate := _own_gate(node)) in self.integer_ops}
        sizes = defaultdict[ir.Value, list[Shape]](list)
        for node, calls in calls_by_node.items():
            for call in calls:
                self._add_kernel(node, call)
                for value, shape in zip(node.outputs, call.outputs, strict=False):
                    sizes[value].append(shape)
        sizes.update({value: [np.shape(feed[str(value.name)])] for value in plan.model.ir.graph.inputs})
        for value, shapes in sizes.items():
            self._add_tensor(value, shapes)

    def _add_kernel(self, node: ir.Node, call: _Call) -> None:
        if node not in self.integer_ops and not is_op(node, "Conv", "Gemm", "LSTM", "MatMul"):
            return
        in_float, in_integers = (
            np.array(
                [item.nanoseconds(item.work(node, call.inputs, call.outputs[0], flag)) for item in self._processors]
            )
            for flag in (False, True)
        )
        item, conv = self._item(node), _fusing_conv(node)
        self.labelling.pay_if(item, False, in_integers)
        if not is_op(_own_gate(node), "Sigmoid"):  # In float, a SiLU is one kernel.
            self.labelling.pay_if(True if conv is None else self._item(conv), item, in_float)
        if is_op(node, "Conv"):
            is_blocked = np.array([processor.is_blocked(node, call.inputs[1]) for processor in self._processors])
            sides = ([operand(node, 0).producer()], call.inputs[0]), (_after(node), call.outputs[0])
            for neighbours, shape in sides:
                if shape[1] > 4 and not all(is_op(other, *_IN_BLOCKS) for other in neighbours):
                    self.labelling.pay_if(True, item, is_blocked * self._moving(REORDER, [shape]))

    def _add_tensor(self, value: ir.Value, shapes: list[Shape]) -> None:
        if value.dtype != ir.DataType.FLOAT:
            return
        producer = value.producer()
        consumers = [node for node in value.consumers() if not is_op(node, "Shape", "Size")]
        outside = [False] * (value.is_graph_output() or producer is None)
        writes_integers = producer in self.integer_ops and self.integer_ops[producer].outputs[0].state is not State.FP32
        items = [self._item(producer) if writes_integers or producer in self._hosts else False, *outside]
        self.labelling.pay_if_mixed([*items, *map(self._item, consumers)], _MIXING * self._moving(CONVERSION, shapes))
        if len(shapes[0]) > 2:
            layouts = [*outside, *map(self._layout, filter(None, [producer, *consumers]))]
            # Of floats, half the time, and beside a float Conv with a change to or from its blocks.
            costs = self._moving(TRANSPOSE, shapes) + self._moving(REORDER, shapes)
            self.labelling.pay_if_mixed(layouts, _MIXING * costs)

    def in_float(self, true: Collection[Hashable]) -> list[ir.Node]:
        """Return the integer ops that a labelling moves to float."""
        return [node for node in self.integer_ops if self._item(node) not in true]

    def _item(self, node: ir.Node | None) -> Hashable:
        node = self._hosts.get(node, node)
        return node if node in self.integer_ops else False

    def _layout(self, node: ir.Node) -> Hashable:
        """Return the item that is true if the node is channels-last."""
        if is_op(node, *_WINDOWED):
            return self._item(node)
        return ("channels last", node) if node.op_type in _IN_ANY_LAYOUT else False

    def _moving(self, kind: str, shapes: list[Shape]) -> Costs:
        work: Work = {"call": len(shapes), kind: sum(map(math.prod, shapes))}
        return np.array([processor.nanoseconds(work) for processor in self._processors])


def _after(conv: ir.Node) -> list[ir.Node | None]:
    result = conv.outputs[0]
    return [*result.consumers(), *[None] * result.is_graph_output()]


def _fusing_conv(node: ir.Node) -> ir.Node | None:
    """Return the Conv whose float kernel would also do this residual Add, at no cost."""
    return next((producer for producer in node.predecessors() if is_op(producer, "Conv") and is_op(node, "Add")), None)


def _own_gate(node: ir.Node) -> ir.Node | None:
    """Return the f of `x * f(x)`."""
    gates = (gate for gate in node.predecessors() if is_op(gate, "HardSigmoid", "Sigmoid") and is_op(node, "Mul"))
    return next((gate for gate in gates if gate.inputs[0] in node.inputs), None)


def _calls(plan: Plan, feed: Mapping[str, Any], device: torch.device | str) -> dict[ir.Node, list[_Call]]:
    """A node in a Loop has several, and one in a branch that is not taken has none."""
    calls = defaultdict(list)

    def record(node: ir.Node, inputs: list[Any], compute: Compute) -> Sequence[Any]:
        outputs = compute(inputs)
        calls[node].append(_Call(*([getattr(item, "shape", ()) for item in side] for side in (inputs, outputs))))
        return outputs

    with torch.no_grad(), repeatable(device):
        TorchExecutor(plan.model.for_few_passes(), device).run_through(record, feed)
    return calls
