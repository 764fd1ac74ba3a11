"""One policy for each stored weight, however many layers use it."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import onnx_ir as ir

from quantmill.graph.analysis.integer_kernels import reduction_axes
from quantmill.graph.analysis.operands import permutation, weight_indices
from quantmill.graph.editor import operand
from quantmill.numerics import NumberFormat, PairLimit, Policy
from quantmill.settings.target import Format
from quantmill.stages.dispatch.blocks import block_axis, stored_axis
from quantmill.stages.dispatch.formats import policy_of
from quantmill.stages.dispatch.selection import Choice


class _Use(NamedTuple):
    choice: Choice
    channel_axis: int | None
    block_axis: int | None
    pair_axes: tuple[int, ...] | None


def weight_policies(choices: Mapping[ir.Node, Choice], number_format: Format) -> dict[ir.Value, Policy]:
    uses = defaultdict(list)
    for node, choice in choices.items():
        for index in weight_indices(node) if choice.covers("weight") else ():
            stored, axis = stored_axis(node, index)
            blocks = block_axis(node, number_format.block_size) if choice.rule.blocks else None
            has_byte_kernel = index > 0 and choice.covers("input") and (choice.precision.activation_bits or 0) <= 8
            pairs = _pair_axes(node, index, stored) if has_byte_kernel else None
            uses[stored].append(_Use(choice, None if choice.rule.per_tensor else axis, blocks, pairs))
    return {
        stored: _with_pair_limit(_policy_for(its_uses, number_format), its_uses, number_format.pair_limit)
        for stored, its_uses in uses.items()
    }


def _pair_axes(layer: ir.Node, index: int, stored: ir.Value) -> tuple[int, ...] | None:
    """Return the layer's reduction axes in the weight as it is stored, before any Transpose."""
    assert stored.const_value is not None
    shape, transpose = stored.const_value.shape.numpy(), operand(layer, index).producer()
    order = range(len(shape)) if transpose is None else permutation(transpose, len(shape))
    axes = reduction_axes(layer, tuple(shape[axis] for axis in order))
    return None if axes is None else tuple(order[axis] for axis in axes)


def _with_pair_limit(policy: Policy, uses: list[_Use], limit: int | None) -> Policy:
    orders = {use.pair_axes for use in uses if use.pair_axes is not None}
    is_signed_integer = policy.signed and policy.format is NumberFormat.INTEGER
    if limit is None or not orders or not is_signed_integer or 2 * max(-policy.qmin, policy.qmax) <= limit:
        return policy
    if len(orders) == 1 and policy.symmetric:
        return dataclasses.replace(policy, pairs=PairLimit(limit, orders.pop()))
    # A zero point shifts every pair, and a weight summed along two axes has two sets of them. Half the limit fits all.
    return dataclasses.replace(policy, limits=(max(policy.qmin, -(limit // 2)), min(policy.qmax, limit // 2)))


def _policy_for(uses: list[_Use], number_format: Format) -> Policy:
    """Take the largest of the uses' bit widths, and the finest scales on which they all agree."""
    if not any(use.choice.covers("input") for use in uses):
        number_format = dataclasses.replace(number_format, limits=None)
    precisions = [use.choice.precision for use in uses]
    bits, is_float8 = max(item.weight_bits for item in precisions), any(item.is_float8 for item in precisions)
    policy, first = policy_of(number_format, bits, is_float8), uses[0]
    if first.block_axis is not None and all(use.block_axis == first.block_axis for use in uses):
        return dataclasses.replace(policy, axis=first.block_axis, block_size=number_format.block_size)
    agree = number_format.per_channel and all(use.channel_axis == first.channel_axis for use in uses)
    return dataclasses.replace(policy, axis=first.channel_axis if agree else None)
