"""The layers and embeddings of a decoder's graph, and the matrices that they read."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx_ir as ir
import torch

from quantmill import ops
from quantmill.chat.feeds import IDS
from quantmill.graph.editor import attribute, input_at, is_op, only_consumer, operand
from quantmill.graph.nodes import name_of


@dataclass(frozen=True)
class Matrix:
    """A stored weight, seen as inputs x outputs. An embedding's tokens are its outputs, as in a tied output layer."""

    value: ir.Value
    is_transposed: bool

    @property
    def shape(self) -> tuple[int, int]:
        assert self.value.const_value is not None
        rows, columns = self.value.const_value.shape.numpy()
        return (columns, rows) if self.is_transposed else (rows, columns)

    def read(self, device: torch.device | str = "cpu") -> torch.Tensor:
        stored = ops.to_torch(self.value.const_value).to(device)
        return stored.T if self.is_transposed else stored

    @cached_property
    def key(self) -> str:
        """It goes by content, since each file of an export may have its own name for a weight."""
        assert self.value.const_value is not None
        digest = hashlib.sha256(repr((self.shape, self.is_transposed)).encode())
        digest.update(np.ascontiguousarray(self.value.const_value.numpy()).data)
        return digest.hexdigest()[:24]


@dataclass(frozen=True)
class Layer:
    node: ir.Node
    matrix: Matrix

    @property
    def name(self) -> str:
        return name_of(self.node)

    @property
    def is_embedding(self) -> bool:
        return self.node.op_type == "Gather"

    @property
    def input(self) -> ir.Value:
        return operand(self.node, int(self.is_embedding))

    @property
    def residual(self) -> ir.Value | None:
        """What is added to the layer's result, apart from a bias."""
        result = self.node.outputs[0]
        while (join := only_consumer(result)) is not None and (is_op(join, "Add") or join.op_type.startswith("Skip")):
            other = operand(join, int(operand(join, 0) is result))
            if not other.is_initializer():
                return other
            result = join.outputs[0]
        return None


def layers_of(model: ir.Model) -> list[Layer]:
    """Return them in the graph's order. Layers that share a weight share its `Matrix`."""
    shared: dict[Matrix, Matrix] = {}
    found = ((node, _matrix_of(node)) for node in model.graph.all_nodes())
    return [Layer(node, shared.setdefault(matrix, matrix)) for node, matrix in found if matrix is not None]


def _matrix_of(node: ir.Node) -> Matrix | None:
    if is_op(node, "Gather") and attribute(node, "axis", 0) == 0 and _is_token_index(operand(node, 1)):
        value, is_transposed = operand(node, 0), True
    elif is_op(node, "MatMul") or (is_op(node, "Gemm") and _is_plain_gemm(node)):
        value, is_transposed = operand(node, 1), bool(attribute(node, "transB", 0))
    else:
        return None
    while (producer := value.producer()) and is_op(producer, "Transpose"):
        value, is_transposed = operand(producer, 0), is_transposed ^ (list(attribute(producer, "perm", ())) != [0, 1])
    tensor = value.const_value
    is_matrix = tensor is not None and tensor.dtype == ir.DataType.FLOAT and len(tensor.shape) == 2
    return Matrix(value, is_transposed) if is_matrix else None


def _is_plain_gemm(node: ir.Node) -> bool:
    is_scaled = attribute(node, "alpha", 1) != 1 or (input_at(node, 2) is not None and attribute(node, "beta", 1) != 1)
    return not is_scaled and not attribute(node, "transA", 0)


def _is_token_index(value: ir.Value) -> bool:
    """Tables of positions and of rotary angles are small, and stay in float."""
    while (producer := value.producer()) and is_op(producer, "Cast", "Reshape"):
        value = operand(producer, 0)
    return value.name == IDS
