"""Binds a node to the code that computes it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch

from quantmill.ops.conversion import COMPUTED_TYPES, to_torch
from quantmill.ops.ort_fallback import OrtFallback
from quantmill.ops.registry import NotNative, Op, declaration_of

Subgraphs = Mapping[str, Callable[..., list]]
# Takes the node's inputs (None where absent) and its subgraphs by attribute name; returns its outputs in order.
Kernel = Callable[[Sequence[Any], Subgraphs], Sequence[Any]]

_COMPUTED = frozenset(COMPUTED_TYPES.values())


def kernel_for(node: ir.Node, opset_imports: Mapping[str, int]) -> Kernel:
    """Return the node's kernel. One that is not native also takes the node's `outer_values`, after its inputs."""
    fallback = OrtFallback(node, opset_imports)
    declared = declaration_of(node)
    if declared is None or not is_native(node, opset_imports):
        return fallback
    keywords = _keywords(declared, node, _opset_of(node, opset_imports))
    output_count = len(node.outputs)

    def kernel(inputs: Sequence[Any], subgraphs: Subgraphs) -> Sequence[Any]:
        if not declared.any_type and not all(map(_is_computable, inputs)):
            return fallback(inputs, subgraphs)
        try:
            result = declared.function(*inputs, **keywords, **subgraphs)
        except NotNative:
            return fallback(inputs, subgraphs)
        return result[:output_count] if isinstance(result, tuple) else (result,)

    return kernel


def is_native(node: ir.Node, opset_imports: Mapping[str, int]) -> bool:
    """Whether torch runs the node, as far as its attributes and declared types tell."""
    declared = declaration_of(node)
    if declared is None or _opset_of(node, opset_imports) < declared.since:
        return False
    if not all(map(declared.takes, node.attributes.values())):
        return False
    if declared.handles is not None and not declared.handles(node):
        return False
    types = (value.dtype for value in node.inputs if value is not None and value.dtype is not None)
    return declared.any_type or all(dtype in COMPUTED_TYPES for dtype in types)


def _opset_of(node: ir.Node, opset_imports: Mapping[str, int]) -> int:
    return opset_imports.get(node.domain) or opset_imports.get(node.domain or "ai.onnx", 0)


def _is_computable(value: Any) -> bool:
    return value is None or (isinstance(value, torch.Tensor) and value.dtype in _COMPUTED)


def _keywords(declared: Op, node: ir.Node, opset: int) -> dict[str, Any]:
    context = {"node": node, "opset": opset, "output_count": len(node.outputs)}
    keywords: dict[str, Any] = {name: value for name, value in context.items() if name in declared.keywords}
    for name, attribute in node.attributes.items():
        if attribute.type == ir.AttributeType.TENSOR:
            with torch.inference_mode(False):  # The kernel outlives this run, and may serve training next.
                keywords[name] = to_torch(attribute.value)
        elif attribute.type != ir.AttributeType.GRAPH:
            keywords[name] = attribute.value
    return keywords
