"""From chosen operations to configs, with every shared scale settled."""

import dataclasses
from collections.abc import Mapping

import onnx_ir as ir

from quantmill import ops
from quantmill.errors import InputError
from quantmill.graph.analysis.operands import activation_indices, weight_indices
from quantmill.graph.editor import attribute, is_op, operand
from quantmill.numerics import Policy
from quantmill.quantization import OperationQuantizationConfig, State, TensorQuantizationConfig
from quantmill.settings import Target
from quantmill.stages.dispatch.formats import DYNAMIC_FORMAT, policy_of
from quantmill.stages.dispatch.selection import SLOWER_IN_INTEGERS, Choice
from quantmill.stages.dispatch.weights import weight_policies

Config = TensorQuantizationConfig


class ConfigBuilder:
    def __init__(self, choices: Mapping[ir.Node, Choice], target: Target) -> None:
        self.operations: dict[ir.Node, OperationQuantizationConfig] = {}
        self._target = target
        self._weight_policies = weight_policies(choices, target.weights)
        self._quantized_at_source: dict[ir.Value, Config] = {}
        self._constant_policies: dict[ir.Value, Policy] = {}
        self._first_consumer: dict[tuple[ir.Value, Policy], Config] = {}
        for node, choice in choices.items():
            self._wire(node, choice)

    def _wire(self, node: ir.Node, choice: Choice) -> None:
        inputs, outputs = _float_ports(node)
        for index in weight_indices(node) if choice.covers("weight") else ():
            inputs[index] = self._weight(node, index)
        if choice.falls_back:
            inputs[0].keep_float(SLOWER_IN_INTEGERS)
        if choice.precision.activation_bits is not None:
            policy = policy_of(self._target.activations, choice.precision.activation_bits, choice.precision.is_float8)
            if choice.rule.constraint == "same_as_input" and node.inputs[0] in self._quantized_at_source:
                policy = self._quantized_at_source[operand(node, 0)].policy
            if choice.rule.is_only_dynamic(node.op_type):
                policy = dataclasses.replace(policy, dynamic=True)
            for index in _quantized_inputs(node) if choice.covers("input") else ():
                inputs[index] = self._consumer_config(node, index, self._input_policy(choice, index, policy))
                inputs[index].may_be_dynamic = choice.rule.dynamic and _has_dynamic_kernel(node, policy)
            if choice.skip is not None:
                inputs[choice.skip] = self._consumer_config(node, choice.skip, policy)
            if choice.covers("bias") and not choice.precision.is_float8:
                _derive_bias(node, inputs)
            if choice.covers("output"):
                outputs = self._outputs(node, choice, policy, inputs)
        self.operations[node] = OperationQuantizationConfig(node, inputs, outputs, not ops.is_passive(node))

    def _input_policy(self, choice: Choice, index: int, policy: Policy) -> Policy:
        bits = choice.rule.second_input_bits if index == 1 else None
        return policy if bits is None or bits >= policy.bits else policy_of(self._target.activations, bits, False)

    def _consumer_config(self, node: ir.Node, index: int, policy: Policy) -> Config:
        """A value is quantized once for each policy: by its producer, or else with its first consumer's scale."""
        value, config = operand(node, index), Config(_input_id(node, index), policy)
        if value.is_initializer() and index not in weight_indices(node) and not is_op(node, "Transpose"):
            policy = self._constant_policies.setdefault(value, self._weight_policies.get(value, policy))  # Stored once.
        source = self._quantized_at_source.get(value)
        if source is not None and source.policy == policy:
            config.follow(source, State.OVERLAPPED)
        elif (first := self._first_consumer.setdefault((value, policy), config)) is not config:
            config.follow(first, State.PASSIVE)
        return config

    def _weight(self, node: ir.Node, index: int) -> Config:
        value = operand(node, index)
        transpose = value.producer()
        if transpose is None:
            return self._consumer_config(node, index, self._weight_policies[value])
        policy = self._weight_policies[operand(transpose, 0)]
        if transpose not in self.operations:
            stored = self._consumer_config(transpose, 0, policy)
            moved = self._quantized_at_source[value] = _overlapped(_output_id(transpose, 0), stored)
            self.operations[transpose] = OperationQuantizationConfig(transpose, [stored], [moved], is_active=False)
        return self._consumer_config(node, index, policy)

    def _outputs(self, node: ir.Node, choice: Choice, policy: Policy, inputs: list[Config]) -> list[Config]:
        last, rule = choice.fused or node, choice.rule
        ids = [_output_id(last, index) for index in range(len(last.outputs))]
        if rule.constraint == "same_as_input":
            outputs = [_overlapped(id, inputs[0]) for id in ids]
        else:
            fixed_range = None if rule.fixed_range is None else (rule.fixed_range[0], rule.fixed_range[1])
            outputs = [Config(id, policy, fixed_range) for id in ids]
        if rule.constraint is not None:
            for index in _quantized_inputs(node):
                _join(inputs[index], outputs[0])
        self._quantized_at_source.update(zip(last.outputs, outputs, strict=True))
        if choice.fused is None:
            return outputs
        fused_inputs, index = _float_ports(last)[0], last.inputs.index(node.outputs[0])
        fused_inputs[index] = _overlapped(_input_id(last, index), outputs[0])
        self.operations[last] = OperationQuantizationConfig(last, fused_inputs, outputs)
        return [_overlapped(_output_id(node, 0), outputs[0])]


def _quantized_inputs(node: ir.Node) -> list[int]:
    """The bounds of a Clip and the fill of a Pad are parameters of their kernels."""
    return activation_indices(node)[: 1 if is_op(node, "Clip", "Pad") else None]


def _has_dynamic_kernel(node: ir.Node, policy: Policy) -> bool:
    """MatMulInteger cannot transpose its input."""
    is_plain = not node.attributes.get_int("transA", 0) and weight_indices(node) == [1]
    return policy.dynamic or (is_plain and policy == DYNAMIC_FORMAT)


def _join(first: Config, second: Config) -> None:
    """Make two groups one. A root with a fixed range stays the root."""
    follower, root = first.dominated_by, second.dominated_by
    if follower is root:
        return
    if follower.fixed_range is not None:
        follower, root = root, follower
    if follower.fixed_range not in (None, root.fixed_range):
        raise InputError(
            f"The target ties {follower.id} to {root.id}, but fixes their ranges differently. "
            "Keep one of the two ops in float with an override."
        )
    follower.follow(root, State.PASSIVE)


def _derive_bias(node: ir.Node, inputs: list[Config]) -> None:
    if is_op(node, "ConvTranspose") and attribute(node, "group", 1) > 1 and inputs[1].policy.axis is not None:
        return  # Its groups share their weight scales, so the bias has more channels than there are scales.
    for index, (value, role) in enumerate(zip(node.inputs, ops.roles_of(node), strict=True)):
        is_bias = role is ops.Role.BIAS or (index == 2 and node.op_type.endswith("Normalization"))
        if is_bias and value is not None and value.is_initializer() and len(value.uses()) == 1:
            activation, weight = inputs[:2]
            inputs[index] = Config(inputs[index].id, Policy(bits=32, axis=None if weight.policy.axis is None else 0))
            inputs[index].derive_from(activation, weight)


def _float_ports(node: ir.Node) -> tuple[list[Config], list[Config]]:
    roles = ops.roles_of(node)
    inputs = [Config.in_float(_input_id(node, index), _why_float(role)) for index, role in enumerate(roles)]
    reason = _why_float(ops.Role.DATA)
    return inputs, [Config.in_float(_output_id(node, index), reason) for index in range(len(node.outputs))]


def _why_float(role: ops.Role) -> str:
    if role in (ops.Role.DATA, ops.Role.WEIGHT, ops.Role.BIAS):
        return "the target has no integer kernel for this at this precision"
    return "shapes, indices and masks stay exact"


def _overlapped(id: str, other: Config) -> Config:
    config = Config(id, other.policy)
    config.follow(other, State.OVERLAPPED)
    return config


def _input_id(node: ir.Node, index: int) -> str:
    return f"{node.name}:in{index}"


def _output_id(node: ir.Node, index: int) -> str:
    return f"{node.name}:out{index}"
