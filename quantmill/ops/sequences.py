"""Sequences, which are lists, and optionals, which are a value or None."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from quantmill.ops.control_flow import join
from quantmill.ops.conversion import integers
from quantmill.ops.registry import Role, register_op


@register_op("SequenceEmpty")
def sequence_empty(*, dtype: int = 1) -> list:
    return []


@register_op("SequenceConstruct", any_type=True)
def sequence_construct(*items: Any) -> list:
    return list(items)


@register_op("SequenceLength", Role.MEASURED, any_type=True)
def sequence_length(items: list) -> Tensor:
    return torch.tensor(len(items))


@register_op("SequenceAt", Role.DATA, Role.SHAPE, any_type=True)
def sequence_at(items: list, position: Tensor) -> Any:
    return items[int(position)]


@register_op("SequenceInsert", Role.DATA, Role.DATA, Role.SHAPE, any_type=True)
def sequence_insert(items: list, item: Any, position: Tensor | None = None) -> list:
    index = len(items) if position is None else int(position)
    return [*items[:index], item, *items[index:]]


@register_op("SequenceErase", Role.DATA, Role.SHAPE, any_type=True)
def sequence_erase(items: list, position: Tensor | None = None) -> list:
    remaining = list(items)
    del remaining[-1 if position is None else int(position)]
    return remaining


@register_op("SequenceMap", any_type=True)
def sequence_map(*operands: Any, body: Callable[..., list], output_count: int) -> tuple[list, ...]:
    columns = [operand if isinstance(operand, list) else [operand] * len(operands[0]) for operand in operands]
    rows = [body(*items) for items in zip(*columns, strict=True)]
    return tuple([row[index] for row in rows] for index in range(output_count))


@register_op("SplitToSequence", Role.DATA, Role.SHAPE)
def split_to_sequence(x: Tensor, sizes: Tensor | None = None, *, axis: int = 0, keepdims: int = 1) -> list:
    if sizes is None:
        return [part.unsqueeze(axis) if keepdims else part for part in x.unbind(axis)]
    return list(x.split(integers(sizes) if sizes.ndim else int(sizes), axis))


@register_op("ConcatFromSequence", any_type=True)
def concat_from_sequence(items: list, *, axis: int, new_axis: int = 0) -> Any:
    return join(items, axis, new_axis=bool(new_axis))


@register_op("Optional", any_type=True)
def optional(value: Any = None, *, type: ir.TypeAndShape | None = None) -> Any:
    return value


@register_op("OptionalHasElement", Role.MEASURED, any_type=True)
def optional_has_element(value: Any = None) -> Tensor:
    return torch.tensor(value is not None)


@register_op("OptionalGetElement", any_type=True)
def optional_get_element(value: Any) -> Any:
    return value
