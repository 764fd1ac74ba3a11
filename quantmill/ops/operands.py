"""What dispatch needs to know about a node's operands."""

import onnx
import onnx_ir as ir

from quantmill.ops.registry import Role, declaration_of
from quantmill.ort_session import operator_schemas

_INDEX_TYPES = frozenset({"tensor(int32)", "tensor(int64)"})
_SHAPE_WORDS = frozenset({"shape", "size", "sizes", "scales", "axis", "axes", "pads", "count", "length", "threshold"})
_MASK_NAMES = frozenset({"attention_bias", "relative_position_bias"})


def roles_of(node: ir.Node) -> tuple[Role, ...]:
    """Return a role for each entry of `node.inputs`, absent ones too."""
    declared = declaration_of(node)
    roles = () if declared is None else declared.roles[: len(node.inputs)]
    is_inferred = declared is None or node.domain
    rest = range(len(roles), len(node.inputs))
    return roles + tuple(_inferred_role(node, index) if is_inferred else Role.DATA for index in rest)


def weight_axis(node: ir.Node, index: int) -> int | None:
    """Return the non-negative output-channel axis of the constant at input `index`, if it is a weight with one."""
    declared = declaration_of(node)
    if declared is None or declared.roles[index : index + 1] != (Role.WEIGHT,):
        return None
    return declared.weight_axis(node, index) if callable(declared.weight_axis) else declared.weight_axis


def is_passive(node: ir.Node) -> bool:
    """Whether the node only moves or picks values of its first input, so that one scale serves both sides."""
    declared = declaration_of(node)
    if declared is None:
        return False
    return declared.passive(node) if callable(declared.passive) else declared.passive


def _inferred_role(node: ir.Node, index: int) -> Role:
    """Infer an operand's role from its type, and from its name in the schema."""
    name, types = _formal_input(node, index)
    value = node.inputs[index]
    if value is not None and value.dtype is not None:
        types = frozenset({f"tensor({value.dtype.name.lower()})"})
    words = name.lower().split("_")
    if "mask" in words or name in _MASK_NAMES or types == {"tensor(bool)"}:
        return Role.MASK
    if words[-1] in _SHAPE_WORDS:
        return Role.SHAPE
    return Role.INDEX if types and types <= _INDEX_TYPES else Role.DATA


def _formal_input(node: ir.Node, index: int) -> tuple[str, frozenset[str]]:
    if onnx.defs.has(node.op_type, node.domain):
        formals = onnx.defs.get_schema(node.op_type, node.domain).inputs
    else:
        schema = operator_schemas().get((node.domain, node.op_type))
        formals = [] if schema is None else schema.inputs
    if not formals:
        return "", frozenset()
    formal = formals[min(index, len(formals) - 1)]  # The last may be variadic.
    return formal.name, frozenset(formal.types)
