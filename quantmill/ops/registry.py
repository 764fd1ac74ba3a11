"""The op registry: a torch function and operand roles for each domain and op type."""

import enum
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.metadata import entry_points
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

import onnx_ir as ir

from quantmill import plugins


class Role(enum.Enum):
    DATA = "data"  # Values that may be quantized.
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

    @property
    def is_builtin(self) -> bool:
        return getattr(self.function, "__module__", "").startswith("quantmill.ops.")

    def takes(self, attribute: ir.Attr) -> bool:
        choices = self.keywords.get(attribute.name)
        return choices is not None and (not choices or attribute.value in choices)


def _choices(annotation: Any) -> tuple[Any, ...]:
    if get_origin(annotation) is Literal:
        return get_args(annotation)
    return sum(map(_choices, get_args(annotation)), ()) if get_origin(annotation) is Union else ()


OPS: dict[tuple[str, str], Op] = {}  # By domain and op type.


def register_op(
    op_type: str,
    *roles: Role | str,
    domain: str = "",
    weight_axis: int | AxisRule | None = None,
    passive: bool | NodeTest = False,
    since: int | None = None,
    handles: NodeTest | None = None,
    any_type: bool = False,
) -> Callable[[Function], Function]:
    """Return a decorator that makes a torch function compute an ONNX op, in place of the ONNX Runtime fallback.

    The function's positional parameters are the node's inputs, and its keyword-only ones are the attributes; a subgraph
    arrives as a callable. It may also ask for `node`, `opset` and `output_count`. It returns one value, or a tuple. A
    node falls back if it has an attribute that the function lacks, or a value outside a `Literal` annotation.

    Args:
        op_type: The op's name in ONNX.
        *roles: Of the leading inputs: "data", "weight", "bias", "shape", "index", "mask" or "measured". The other
            inputs are data in ONNX's own domain, and get their roles from their names and types in any other.
        domain: Such as "com.microsoft". By default, ONNX's own.
        weight_axis: The output-channel axis of its weights, or a function of the node and the input's index.
        passive: It only moves or picks values of its first input, so input and output share a scale.
        since: The first opset of the domain whose form of the op it implements. By default 1, or 7 in ONNX's own.
        handles: Takes a node, and tells whether the function implements it.
        any_type: It also takes sequences, and tensors that torch cannot compute with.

    Raises:
        ValueError: The op is one of ONNX's own and built in, or a role is unknown.
    """
    key = "" if domain == "ai.onnx" else domain, op_type
    first = since or (1 if key[0] else 7)

    def register(function: Function) -> Function:
        if not key[0] and key in OPS and OPS[key].is_builtin:
            raise ValueError(f"{op_type} is built in, and cannot be replaced. Check the op's type and domain.")
        OPS[key] = Op(function, tuple(map(Role, roles)), weight_axis, passive, first, handles, any_type)
        return function

    return register


def declaration_of(node: ir.Node) -> Op | None:
    _import_installed_ops()
    return OPS.get((node.domain, node.op_type))


def plugin_digests() -> list[str]:
    """Return a hash of the code of each op that is not built in, for cache keys."""
    _import_installed_ops()
    own = (declared.function for _, declared in sorted(OPS.items()) if not declared.is_builtin)
    return [plugins.code_digest("An op", plugins.name_of(function)) for function in own]


@cache
def _import_installed_ops() -> None:
    for entry in entry_points(group="quantmill.ops"):
        with plugins.blamed_on(f"Importing the op plugin {entry.value}"):
            entry.load()


def input_rank(node: ir.Node, index: int) -> int | None:
    value = node.inputs[index]
    if value is None:
        return None
    shape = value.shape if value.const_value is None else value.const_value.shape
    return None if shape is None else len(shape)
