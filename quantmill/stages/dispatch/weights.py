"""One policy for each stored weight, however many layers use it."""

from collections import defaultdict
from collections.abc import Mapping

import onnx_ir as ir

from quantmill import ops
from quantmill.graph.operands import permutation, stored_weight, weight_indices
from quantmill.numerics import Policy
from quantmill.settings.target import Format
from quantmill.stages.dispatch.selection import Choice


def policy_of(number_format: Format, bits: int, axis: int | None = None) -> Policy:
    return Policy(
        bits=bits,
        signed=number_format.signed,
        symmetric=number_format.symmetric,
        axis=axis if number_format.per_channel else None,
        power_of_two=number_format.power_of_two,
    )


def weight_policies(choices: Mapping[ir.Node, Choice], number_format: Format) -> dict[ir.Value, Policy]:
    """A shared weight gets the widest of its uses' widths, and one scale in all if they disagree on the channels."""
    axes: dict[ir.Value, set[int | None]] = defaultdict(set)
    widths: dict[ir.Value, int] = defaultdict(int)
    for node, choice in choices.items():
        for index in weight_indices(node) if choice.covers("weight") else ():
            stored, axis = _stored_axis(node, index)
            axes[stored].add(axis)
            widths[stored] = max(widths[stored], choice.precision.weight_bits)
    return {
        stored: policy_of(number_format, widths[stored], wanted.pop() if len(wanted) == 1 else None)
        for stored, wanted in axes.items()
    }


def _stored_axis(node: ir.Node, index: int) -> tuple[ir.Value, int | None]:
    value = node.inputs[index]
    stored = None if value is None else stored_weight(value)
    assert value is not None and stored is not None and stored.const_value is not None
    axis, transpose = ops.weight_axis(node, index), value.producer()
    if transpose is None or axis is None:
        return stored, axis
    return stored, permutation(transpose, stored.const_value.shape.rank())[axis]
