"""Accessors for nodes, and the edits that graph passes are made of."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from quantmill.graph.nodes import NameSource, name_of, subgraphs
from quantmill.graph.origins import mark_origin


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    return node is not None and node.domain == "" and node.op_type in op_types


def nodes_of(model: ir.Model, *op_types: str) -> Iterator[ir.Node]:
    """Yield the standard nodes of these types, in subgraphs too, but none that has been removed meanwhile."""
    return (node for node in list(model.graph.all_nodes()) if node.graph is not None and is_op(node, *op_types))


def input_at(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def operand(node: ir.Node, index: int) -> ir.Value:
    """Return a required input."""
    value = input_at(node, index)
    if value is None:
        raise ValueError(f"{node.op_type} node '{node.name}' lacks input {index}")
    return value


def constant_of(value: ir.Value | None) -> np.ndarray | None:
    return None if value is None or value.const_value is None else value.const_value.numpy()


def rank_of(value: ir.Value) -> int | None:
    return None if value.shape is None else len(value.shape)


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def take_attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes.pop(name).value if name in node.attributes else default


def set_attributes(node: ir.Node, **values: Any) -> None:
    for converted in ir.convenience.convert_attributes(values):
        node.attributes[converted.name] = converted


def set_input(node: ir.Node, index: int, value: ir.Value | None) -> None:
    node.resize_inputs(max(len(node.inputs), index + 1))
    node.replace_input_with(index, value)


def retype(node: ir.Node, op_type: str, inputs: Sequence[ir.Value | None], domain: str = "") -> None:
    """Make the node another op, under the same name."""
    mark_origin(node, node)
    node.op_type, node.domain, node.version = op_type, domain, None
    count = max(index for index, value in enumerate(inputs, 1) if value is not None)
    node.resize_inputs(count)
    for index in range(count):
        node.replace_input_with(index, inputs[index])


def only_consumer(value: ir.Value) -> ir.Node | None:
    """Return the consumer of `value`, if it has just one and is no graph output."""
    uses = tuple(value.uses())
    return uses[0].node if len(uses) == 1 and not value.is_graph_output() else None


def graph_of(node: ir.Node) -> ir.Graph:
    assert node.graph is not None
    return node.graph


def remove_node(node: ir.Node) -> None:
    """Remove a node, and the constants that have no other consumer."""
    consumers = [node, *(inner for subgraph in subgraphs(node).values() for inner in subgraph.all_nodes())]
    for consumer in consumers:
        for index in range(len(consumer.inputs)):
            replace_input(consumer, index, None)
    graph_of(node).remove(node)


def replace_input(node: ir.Node, index: int, value: ir.Value | None) -> None:
    """Set an input, and free at once a constant that has lost its last consumer: it may be a large one."""
    old = input_at(node, index)
    set_input(node, index, value)
    if old is not None and old.is_initializer() and not old.uses() and not old.is_graph_output():
        assert old.graph is not None
        del old.graph.initializers[name_of(old)]
        old.const_value = None


class Editor:
    """Makes the edits that need new names."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.names = NameSource(model)

    def constant(self, hint: str, content: np.ndarray | ir.TensorProtocol) -> ir.Value:
        return self.named_constant(self.names.fresh(hint), content)

    def named_constant(self, name: str, content: np.ndarray | ir.TensorProtocol) -> ir.Value:
        tensor = ir.tensor(np.asarray(content)) if isinstance(content, np.ndarray | np.generic) else content
        value = ir.val(name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        self.model.graph.register_initializer(value)
        return value

    def set_constant(self, node: ir.Node, index: int, content: np.ndarray, role: str) -> None:
        """Give a node new content for an input, under the old name unless that has other consumers."""
        old = input_at(node, index)
        reusable = old is not None and old.is_initializer() and only_consumer(old) is node
        name = name_of(old) if old is not None and reusable else self.names.fresh(f"{node.name}_{role}")
        replace_input(node, index, None)
        set_input(node, index, self.named_constant(name, content))

    def node(self, op_type: str, inputs: Sequence[ir.Value], hint: str, **attributes: Any) -> ir.Node:
        """Return a named node with one output, not yet in a graph."""
        node = ir.node(op_type, inputs, attributes, name=self.names.fresh(f"{hint}_{op_type}"))
        node.outputs[0].name = self.names.fresh(f"{node.name}_output")
        return node

    def before(self, anchor: ir.Node, op_type: str, inputs: Sequence[ir.Value], **attributes: Any) -> ir.Value:
        node = self.node(op_type, inputs, name_of(anchor), **attributes)
        graph_of(anchor).insert_before(anchor, node)
        return node.outputs[0]

    def append(self, old: ir.Value, op_type: str, others: Sequence[ir.Value] = (), **attributes: Any) -> ir.Value:
        """Pass a node's output through one more op, whose result takes over the name and the consumers."""
        producer = old.producer()
        assert producer is not None
        node = self.node(op_type, [old, *others], name_of(producer), **attributes)
        graph_of(producer).insert_after(producer, node)
        new = node.outputs[0]
        spare = new.name
        _take_over(old, new)
        node.replace_input_with(0, old)
        old.name = spare
        return new

    def absorb(self, node: ir.Node, source: ir.Value) -> None:
        """Remove a node whose result `source` now holds; `source` takes over the result's name."""
        _take_over(node.outputs[0], source)
        remove_node(node)

    def bypass(self, node: ir.Node, results: Sequence[ir.Value]) -> None:
        """Remove a node in favour of values that equal its outputs. Graph outputs keep their names."""
        for old, new in zip(node.outputs, results, strict=False):
            self.substitute(old, new)
        remove_node(node)

    def substitute(self, old: ir.Value, new: ir.Value) -> None:
        """Leave a node's output unused, in favour of an equal value from before that node."""
        node = old.producer()
        assert node is not None
        for consumer, index in old.uses():
            consumer.replace_input_with(index, new)
        if old.is_graph_output():
            _take_over(old, new if can_become_output(new, graph_of(node)) else self.before(node, "Identity", [new]))


def can_become_output(value: ir.Value, graph: ir.Graph) -> bool:
    """A graph's outputs must be distinct, and made by its own nodes."""
    producer = value.producer()
    return producer is not None and producer.graph is graph and not value.is_graph_output()


def _take_over(old: ir.Value, new: ir.Value) -> None:
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    new.name, new.type, new.shape, new.doc_string = old.name, old.type, old.shape, old.doc_string
    new.metadata_props.update(old.metadata_props)
