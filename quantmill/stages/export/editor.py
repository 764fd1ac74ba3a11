"""Small edits to the graph that is being exported."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir
import torch

from quantmill.graph import NameSource
from quantmill.graph.walking import name_of

_LARGEST_SHARED_CONSTANT = 1 << 16


class Editor:
    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._names = NameSource(model)
        self._constants: dict[tuple[ir.DataType, tuple[int, ...], bytes], ir.Value] = {}

    def constant(self, hint: str, content: torch.Tensor, dtype: ir.DataType = ir.DataType.FLOAT) -> ir.Value:
        """Add an initializer. Small equal ones, such as zero points, are stored once."""
        array = content.detach().numpy()
        if dtype.is_integer():
            array = array.astype(np.int32 if dtype.bitwidth > 8 else np.int8 if dtype.is_signed() else np.uint8)
        array = array.astype(dtype.numpy(), copy=False)
        if array.size > _LARGEST_SHARED_CONSTANT:
            return self._initializer(hint, array, dtype)
        key = dtype, array.shape, array.tobytes()
        if key not in self._constants:
            self._constants[key] = self._initializer(hint, array, dtype)
        return self._constants[key]

    def before(
        self, anchor: ir.Node, op_type: str, *inputs: ir.Value, **attributes: int | list[int] | None
    ) -> ir.Value:
        """Add a node just before `anchor`, in its graph, and return the node's output."""
        name = self._names.fresh(f"{inputs[0].name}_{_SUFFIXES.get(op_type, op_type.lower())}")
        given = {key: value for key, value in attributes.items() if value is not None}
        node = ir.node(op_type, inputs, given, name=self._names.fresh(f"{name}_node"))
        node.outputs[0].name = name
        assert anchor.graph is not None
        anchor.graph.insert_before(anchor, node)
        return node.outputs[0]

    def rewrite_output(self, value: ir.Value, build: Callable[[ir.Node, ir.Value], ir.Value]) -> None:
        """Put nodes between a value and its readers. `build` adds them before the node that it is given.

        The result takes over the value's name, type and place among the graph's outputs.
        """
        producer, name, uses = value.producer(), name_of(value), list(value.uses())
        assert producer is not None and producer.graph is not None
        graph = producer.graph
        placeholder = ir.node("Identity", [None], name="placeholder")
        graph.insert_after(producer, placeholder)
        result = build(placeholder, value)
        graph.remove(placeholder)
        for reader, index in uses:
            reader.replace_input_with(index, result)
        for index, output in enumerate(graph.outputs if value.is_graph_output() else ()):
            if output is value:
                graph.outputs[index] = result
        value.name, result.name = self._names.fresh(f"{name}_raw"), name
        result.type, result.shape, result.doc_string = value.type, value.shape, value.doc_string
        value.type = value.shape = None

    def _initializer(self, hint: str, array: np.ndarray, dtype: ir.DataType) -> ir.Value:
        name = self._names.fresh(hint)
        value = ir.Value(name=name, const_value=ir.Tensor(array, dtype, name=name))
        value.dtype, value.shape = dtype, ir.Shape(array.shape)
        self._model.graph.register_initializer(value)
        return value


_SUFFIXES = {"QuantizeLinear": "q", "DequantizeLinear": "dq"}
