"""Conv, Gemm and MatMul in one form: matrices, one a group, that multiply rows of inputs."""

import math
from dataclasses import dataclass

import onnx_ir as ir
import torch

from quantmill import ops
from quantmill.data import Batch
from quantmill.graph.analysis.operands import permutation, stored_weight, weight_indices
from quantmill.graph.editor import attribute, only_consumer, operand, rank_of
from quantmill.ops.windows import Window, pad_last_axes


@dataclass(frozen=True, eq=False)
class LinearOp:
    node: ir.Node
    weight: ir.Value  # As stored.
    output_axis: int  # Of the stored weight.

    @property
    def input(self) -> ir.Value:
        return operand(self.node, 0)

    @property
    def channel_axis(self) -> int:
        """Of the input and the output alike."""
        return 1 if self.node.op_type == "Conv" else -1

    @property
    def shape(self) -> tuple[int, ...]:
        assert self.weight.const_value is not None
        return tuple(self.weight.const_value.shape.numpy())

    @property
    def inputs(self) -> int:
        return self.shape[1 - self.output_axis] * self.groups

    @property
    def outputs(self) -> int:
        return self.shape[self.output_axis]

    @property
    def row_length(self) -> int:
        """How many values are summed into one output."""
        return math.prod(self.shape) // self.outputs

    @property
    def groups(self) -> int:
        return int(attribute(self.node, "group", 1))

    def is_on_axis(self, value: ir.Value, axis: int) -> bool:
        return self.channel_axis == axis or rank_of(value) == 2

    def can_rescale(self, value: ir.Value, axis: int) -> bool:
        """Whether its channels are on this axis of its input or output, and no other op reads its weight."""
        return only_consumer(self.weight) is self.node and self.is_on_axis(value, axis)

    def blocks(self, weight: torch.Tensor) -> torch.Tensor:
        """Return the weight by group, output channel, input channel and tap."""
        rows = weight.movedim(self.output_axis, 0)
        return rows.reshape(self.groups, len(rows) // self.groups, rows.shape[1], -1)

    def from_blocks(self, blocks: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        return blocks.reshape(like.movedim(self.output_axis, 0).shape).movedim(0, self.output_axis)

    def unmasked(self, tensor: torch.Tensor, batch: Batch) -> torch.Tensor:
        """Return its input without the padded positions. A Conv's patches need their neighbours, so it keeps all."""
        return tensor if self.node.op_type == "Conv" else batch.unmasked(tensor)

    def sample_rows(self, tensor: torch.Tensor, max_rows: int) -> torch.Tensor:
        """Draw input rows, or patches for a Conv, and return them by group."""
        return self.rows_at(tensor, torch.randperm(self.row_count(tensor))[:max_rows])

    def row_count(self, tensor: torch.Tensor) -> int:
        if self.node.op_type != "Conv":
            return tensor.shape[:-1].numel()
        return len(tensor) * self._patches(tensor[:1, :1]).shape[2 : tensor.ndim].numel()

    def rows_at(self, tensor: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        if self.node.op_type != "Conv":
            return tensor.reshape(-1, tensor.shape[-1])[places][None]
        return self._grouped(self._patches(tensor).movedim(1, tensor.ndim - 1), tensor.ndim - 1, places)

    def patches(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return all that the layer reads, by position, tap and input channel."""
        if self.node.op_type != "Conv":
            return tensor.reshape(-1, 1, self.inputs)
        return self._patches(tensor).movedim(1, -1).reshape(-1, math.prod(self.shape[2:]), self.inputs)

    def output_rows_at(self, tensor: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        """Return the part of an output that `rows_at` gives the inputs of."""
        tensor = torch.atleast_2d(tensor.movedim(self.channel_axis, -1))
        return self._grouped(tensor, tensor.ndim - 1, places)

    def _grouped(self, tensor: torch.Tensor, axes: int, places: torch.Tensor) -> torch.Tensor:
        chosen = tensor[torch.unravel_index(places, tensor.shape[:axes])]
        return chosen.reshape(len(chosen), self.groups, -1).transpose(0, 1)

    def _patches(self, tensor: torch.Tensor) -> torch.Tensor:
        strides, dilations, pads = (attribute(self.node, name) for name in ("strides", "dilations", "pads"))
        auto_pad = attribute(self.node, "auto_pad", "NOTSET")
        window = Window.over(tensor.shape[2:], self.shape[2:], strides, dilations, pads, auto_pad)
        patches = pad_last_axes(tensor, window.before, window.after)
        for axis, dilation in enumerate(window.dilations):
            patches = patches.unfold(2 + axis, window.spans[axis], window.strides[axis])[..., ::dilation]
        return patches


def as_linear_op(node: ir.Node) -> LinearOp | None:
    if node.op_type not in ("Conv", "Gemm", "MatMul") or weight_indices(node) != [1] or attribute(node, "transA"):
        return None
    value = operand(node, 1)
    weight, axis, transpose = stored_weight(value), ops.weight_axis(node, 1), value.producer()
    if weight is None or axis is None:
        return None
    if transpose is None:
        return LinearOp(node, weight, axis)
    return None if node.op_type == "Conv" else LinearOp(node, weight, permutation(transpose, 2)[axis])
