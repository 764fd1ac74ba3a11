"""How an op is declared: its function, and the roles of its operands."""

import enum
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

import onnx_ir as ir


class Role(enum.Enum):
    DATA = "data"  # Values that tolerate rounding.
    WEIGHT = "weight"  # A layer's weight when it is constant; otherwise data.
    BIAS = "bias"
    SHAPE = "shape"  # Read on the host: sizes, axes, bounds of a slice, Resize scales, trip counts.
    INDEX = "index"  # Picks elements.
    MASK = "mask"  # A condition or an attention mask.
    MEASURED = "measured"  # Only its shape or type is read, as by Shape and CastLike.


Function = TypeVar("Function", bound=Callable[..., Any])
AxisRule = Callable[[ir.Node, int], int | None]
NodeTest = Callable[[ir.Node], bool]


class NotNative(Exception):
    """Raised by an op for operands that it does not handle, to have ONNX Runtime run that call."""


@dataclass(frozen=True)
class Op:
    function: Callable[..., Any]
    roles: tuple[Role, ...]
    weight_axis: int | AxisRule | None
    passive: bool | NodeTest
    since: int
    handles: NodeTest | None
    any_type: bool

    @cached_property
    def keywords(self) -> dict[str, tuple[Any, ...]]:
        """Map each keyword to the values that its `Literal` annotation allows; empty where any will do."""
        parameters = inspect.signature(self.function).parameters.values()
        return {p.name: _choices(p.annotation) for p in parameters if p.kind is p.KEYWORD_ONLY}

    def takes(self, attribute: ir.Attr) -> bool:
        choices = self.keywords.get(attribute.name)
        return choices is not None and (not choices or attribute.value in choices)


def _choices(annotation: Any) -> tuple[Any, ...]:
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return sum(map(_choices, get_args(annotation)), ()) if get_origin(annotation) is Union else ()


OPS: dict[str, Op] = {}


def op(
    op_type: str,
    *roles: Role,
    weight_axis: int | AxisRule | None = None,
    passive: bool | NodeTest = False,
    since: int = 7,
    handles: NodeTest | None = None,
    any_type: bool = False,
) -> Callable[[Function], Function]:
    """Register a function as an op of ONNX's own domain.

    Args:
        roles: Those of the leading inputs; the rest are data.
        weight_axis: The output-channel axis of its WEIGHT inputs.
        passive: Its results are values of its first input, only moved or picked.
        since: The first opset whose form of the op it implements.
        handles: Whether it implements this node's attributes.
        any_type: It also takes sequences, and tensors that torch cannot compute with.
    """

    def register(function: Function) -> Function:
        if op_type in OPS:
            raise ValueError(f"{op_type} is declared twice.")
        OPS[op_type] = Op(function, roles, weight_axis, passive, since, handles, any_type)
        return function

    return register


def in_onnx_domain(node: ir.Node) -> bool:
    return node.domain in ("", "ai.onnx")


def declaration_of(node: ir.Node) -> Op | None:
    return OPS.get(node.op_type) if in_onnx_domain(node) else None


def input_rank(node: ir.Node, index: int) -> int | None:
    value = node.inputs[index]
    if value is None:
        return None
    shape = value.shape if value.const_value is None else value.const_value.shape
    return None if shape is None else len(shape)
