"""Optimum's merged decoder: an If that chooses between the first step and the cached ones, over shared weights."""

import hashlib
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from quantmill.errors import InputError
from quantmill.graph.editor import is_op, operand
from quantmill.graph.io.writer import clone_model
from quantmill.graph.nodes import all_values, name_of

SWITCH = "use_cache_branch"


def split_decoder(merged: ir.Model, where: str) -> tuple[ir.Model, ir.Model]:
    """Return the graph of the first step, and that of the cached ones."""
    nodes = [node for node in merged.graph if not is_op(node, "Constant", "Identity")]
    if len(nodes) != 1 or not is_op(nodes[0], "If") or [*nodes[0].outputs] != [*merged.graph.outputs]:
        raise InputError(
            f"{where} is not one If on {SWITCH}, as Optimum merges decoders. Give the checkpoint, or an export with "
            "decoder_model.onnx and decoder_with_past_model.onnx."
        )
    return _branch(merged, "else_branch"), _branch(merged, "then_branch")


def _branch(merged: ir.Model, attribute: str) -> ir.Model:
    model = clone_model(merged)
    graph = model.graph
    switch = next(node for node in graph if is_op(node, "If"))
    branch, declared = switch.attributes[attribute].as_graph(), list(graph.outputs)
    results, nodes, stored = list(branch.outputs), list(branch), list(branch.initializers.values())
    graph.outputs.clear()
    branch.outputs.clear()
    branch.initializers.clear()
    graph.remove(switch, safe=True)
    branch.remove(nodes)
    graph.extend(nodes)
    graph.initializers.update({name_of(value): value for value in stored})
    for result, outer in zip(results, declared, strict=True):
        # The cached step has only placeholders for the encoder's keys and values.
        if result.is_initializer() or is_op(result.producer(), "Constant"):
            continue
        result.name, result.type, result.shape = outer.name, outer.type, outer.shape
        graph.outputs.append(result)
    ir.passes.common.RemoveUnusedNodesPass()(model)
    for value in [value for value in graph.inputs if not value.uses()]:
        graph.inputs.remove(value)
    return model


def merge_decoders(first: ir.Model, cached: ir.Model, like: Sequence[ir.Value] = ()) -> ir.Model:
    """Equal matrices are stored once. With `like`, those are the inputs, whether a branch reads them or not."""
    first, cached = clone_model(first), clone_model(cached)
    switch = ir.val(SWITCH, ir.DataType.BOOL, [1])
    declared = [*(like or ()), *first.graph.inputs, *cached.graph.inputs, switch]
    inputs = {name: _twin(value) for name, value in _by_name(declared).items()}
    outputs = _by_name(first.graph.outputs)
    stored: dict[tuple[object, ...], ir.Value] = {}
    branches = {
        attribute: _as_branch(model, prefix, inputs, outputs, stored)
        for attribute, prefix, model in (("else_branch", "first/", first), ("then_branch", "cached/", cached))
    }
    node = ir.node("If", [inputs[SWITCH]], branches, outputs=[_twin(value) for value in outputs.values()], name="step")
    opsets = cached.opset_imports | first.opset_imports
    assert all(opsets[domain] == number for domain, number in cached.opset_imports.items())
    graph = ir.Graph(
        list(inputs.values()),
        node.outputs,
        nodes=[node],
        initializers=list(stored.values()),
        opset_imports=opsets,
        name="decoder",
    )
    return ir.Model(graph, ir_version=max(first.ir_version, cached.ir_version), producer_name=first.producer_name)


def _by_name(values: Sequence[ir.Value]) -> dict[str, ir.Value]:
    found: dict[str, ir.Value] = {}
    for value in values:
        found.setdefault(name_of(value), _twin(value))
    return found


def _twin(value: ir.Value) -> ir.Value:
    """Only the batch keeps its symbol: the two graphs may use one for different lengths."""
    sizes: list[int | str | None] = [*_sizes(value.shape or ir.Shape([]))]
    if len(sizes) > 1 and sizes[0] is None:
        sizes[0] = "batch_size"
    return ir.Value(name=value.name, type=value.type, shape=None if value.shape is None else ir.Shape(sizes))


def _as_branch(
    model: ir.Model,
    prefix: str,
    inputs: dict[str, ir.Value],
    outputs: dict[str, ir.Value],
    stored: dict[tuple[object, ...], ir.Value],
) -> ir.Graph:
    graph = model.graph
    own, nodes = {name_of(value): value for value in graph.outputs}, list(graph)
    outer = {value: inputs[name_of(value)] for value in graph.inputs}
    for value in all_values(model):
        if value not in outer and value.name and not value.is_initializer():
            value.name = prefix + value.name
            value.shape = None if value.shape is None else ir.Shape(_sizes(value.shape))
    for node in graph.all_nodes():
        node.name = prefix + (node.name or "")
    local = []
    for value in graph.initializers.values():
        tensor = value.const_value
        assert tensor is not None
        outer[value] = copy = ir.Value(
            name=prefix + name_of(value), type=value.type, shape=value.shape, const_value=tensor
        )
        # Each tensor that a branch takes from outside costs time at every step.
        if len(tensor.shape) < 2 or _is_for_float_inputs(value):
            local.append(copy)
        else:
            content = tensor.dtype, tuple(tensor.shape.numpy()), hashlib.sha256(tensor.tobytes()).digest()
            outer[value] = stored.setdefault(content, copy)
    graph.outputs.clear()
    graph.remove(nodes)
    for old, new in outer.items():
        for node, index in list(old.uses()):
            node.replace_input_with(index, new)
    for name in outputs.keys() - own.keys():
        sizes = [0, *(size if isinstance(size, int) else 1 for size in list(outputs[name].shape or ())[1:])]
        empty = ir.tensor(np.zeros(sizes, (outputs[name].dtype or ir.DataType.FLOAT).numpy()))
        own[name] = ir.node(
            "Constant", [], {"value": empty}, outputs=[ir.val(prefix + name, empty.dtype)], name=prefix + name
        ).outputs[0]
    nodes += [producer for name in outputs if (producer := own[name].producer()) and producer not in nodes]
    return ir.Graph([], [own[name] for name in outputs], nodes=nodes, initializers=local, name=prefix.rstrip("/"))


def _is_for_float_inputs(weight: ir.Value) -> bool:
    """ONNX Runtime fuses such a layer into MatMulNBits, and fails to load it if its weight lies outside the branch."""
    dequantized = (node.outputs[0] for node in weight.consumers() if is_op(node, "DequantizeLinear"))
    layers = (node for value in dequantized for node in value.consumers() if is_op(node, "Gemm", "MatMul"))
    return any(not is_op(operand(layer, 0).producer(), "DequantizeLinear") for layer in layers)


def _sizes(shape: ir.Shape) -> list[int | None]:
    return [size if isinstance(size, int) else None for size in shape]
