"""If, Loop and Scan. Each subgraph arrives as a callable from its inputs to its outputs."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from quantmill.ops.conversion import to_torch
from quantmill.ops.registry import Role, register_op

Subgraph = Callable[..., list]


@register_op("If", Role.SHAPE, any_type=True)
def if_(condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Any, ...]:
    return tuple(then_branch() if condition else else_branch())


@register_op("Loop", Role.SHAPE, Role.SHAPE, any_type=True)
def loop(
    trip_count: Tensor | None = None, condition: Tensor | None = None, *carried: Any, body: Subgraph, node: ir.Node
) -> tuple[Any, ...]:
    going = torch.tensor(True) if condition is None else condition
    state, rows = list(carried), []
    for trip in itertools.count() if trip_count is None else range(int(trip_count)):
        if not going:
            break
        going, *results = body(torch.tensor(trip), going, *state)
        state = results[: len(carried)]
        rows.append(results[len(carried) :])
    return *state, *_stacked(rows, node, 1 + len(carried))


@register_op("Scan", since=9, any_type=True)
def scan(
    *operands: Any,
    body: Subgraph,
    node: ir.Node,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Any, ...]:
    state, scanned = list(operands[:-num_scan_inputs]), operands[-num_scan_inputs:]
    columns = [
        _items(x, axis)[:: -1 if backwards else 1]
        for x, axis, backwards in _with_defaults(scanned, scan_input_axes, scan_input_directions)
    ]
    rows = []
    for items in zip(*columns, strict=True):
        results = body(*state, *items)
        state = results[: len(state)]
        rows.append(results[len(state) :])
    outputs = _with_defaults(_stacked(rows, node, len(state)), scan_output_axes, scan_output_directions)
    return *state, *(_oriented(y, axis, backwards) for y, axis, backwards in outputs)


def join(parts: Sequence[Any], axis: int, *, new_axis: bool) -> Any:
    """Stack or concatenate, though some parts may have been made on the host, or be of a type that torch lacks."""
    if not isinstance(parts[0], Tensor):
        return np.stack(parts, axis) if new_axis else np.concatenate(parts, axis)
    device = next((part.device for part in parts if not part.is_cpu), parts[0].device)
    together = [part.to(device) for part in parts]
    return torch.stack(together, axis) if new_axis else torch.cat(together, axis)


def _with_defaults(values: Sequence[Any], axes: Sequence[int], directions: Sequence[int]) -> list[tuple[Any, int, int]]:
    zeros = [0] * len(values)
    return list(zip(values, axes or zeros, directions or zeros, strict=True))


def _items(x: Any, axis: int) -> Sequence[Any]:
    return x.unbind(axis) if isinstance(x, Tensor) else [x.take([i], axis).squeeze(axis) for i in range(x.shape[axis])]


def _oriented(y: Any, axis: int, backwards: int) -> Any:
    if isinstance(y, Tensor):
        return (y.flip(0) if backwards else y).movedim(0, axis)
    return np.moveaxis(y[::-1] if backwards else y, 0, axis)


def _stacked(rows: list[list[Any]], node: ir.Node, first_scanned: int) -> list[Any]:
    if rows:
        return [join(column, 0, new_axis=True) for column in zip(*rows, strict=True)]
    return [_no_rows(value) for value in node.attributes["body"].as_graph().outputs[first_scanned:]]


def _no_rows(row: ir.Value) -> Any:
    sizes = [size if isinstance(size, int) else 0 for size in row.shape or ()]
    return to_torch(np.empty([0, *sizes], (row.dtype or ir.DataType.FLOAT).numpy()))
