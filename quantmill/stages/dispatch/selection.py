"""Which operations are quantized, under which rule, and why the others are not."""

import dataclasses
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from quantmill import ops
from quantmill.backends import backend_of
from quantmill.graph.analysis.attention_masks import mask_values, maskings
from quantmill.graph.analysis.dataflow import Edge, Flow
from quantmill.graph.analysis.integer_kernels import breaks_integer_pool
from quantmill.graph.analysis.operands import (
    activation_indices,
    layer_weight_count,
    stored_size,
    weight_indices,
)
from quantmill.graph.editor import input_at, is_op, only_consumer, operand
from quantmill.ops import Role
from quantmill.quantization import Platform
from quantmill.settings import Override, Precision, Rule, Target
from quantmill.stages.dispatch.blocks import block_axis
from quantmill.stages.dispatch.formats import DYNAMIC_FORMAT, policy_of
from quantmill.stages.dispatch.overrides import overridden

UNFUSED_ADVICE = "Give the model as it was before ONNX Runtime's optimizer."
SLOWER_IN_INTEGERS = "its integer kernels would save less time than the conversions around them cost"
FROM_CONSTANTS = "it is computed from shapes and constants alone"
_FUSED_LAYERS = (
    "Attention",
    "EmbedLayerNormalization",
    "Fused",
    "GemmFastGelu",
    "Nhwc",
    "TransposeMatMul",
)  # Prefixes.
# These rank or compare scores, which tolerate noise. Without this stop, a detector would be exact from end to end.
_DECISIONS = {
    *("ArgMax", "ArgMin", "NonMaxSuppression", "NonZero", "TopK"),
    *("Equal", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Less", "LessOrEqual"),
}


@dataclass(frozen=True)
class Choice:
    rule: Rule
    precision: Precision
    fused: ir.Node | None = None  # The activation function, or the Add of a bias, that runs inside this op's kernel.
    skip: int | None = None  # The input of a residual Add that is quantized.
    falls_back: bool = False  # A layer that computes in float for speed.

    def covers(self, port: str) -> bool:
        return port in self.rule.ports and (port == "weight" or self.precision.activation_bits is not None)

    @property
    def is_anchor(self) -> bool:
        """Anchors are quantized for their own sake; the rest only to keep the values between anchors in integers."""
        return self.rule.always or "weight" in self.rule.ports or self.skip is not None

    def with_min_bits(self, weight_bits: int | None, activation_bits: int | None = None) -> "Choice":
        old = self.precision
        weights = max(old.weight_bits, weight_bits or 0)
        activations = old.activation_bits and max(old.activation_bits, activation_bits or 0)
        return dataclasses.replace(self, precision=Precision(weights, activations, old.is_float8))


class Selection:
    def __init__(
        self, model: ir.Model, target: Target, precision: str, overrides: Sequence[Override], in_float: Collection[str]
    ) -> None:
        self.choices: dict[ir.Node, Choice] = {}
        self.left_out: dict[ir.Node, tuple[Platform, str]] = {}
        self._target, self._backend = target, backend_of(target)
        self._flow = Flow(model)
        self._exact = _exact_values(self._flow)
        self._overridden = overridden(self._flow.nodes, overrides)
        self._overridden_late = overridden(self._flow.nodes, [override for override in overrides if override.late])
        layers = [node for node in self._flow.nodes if weight_indices(node)]
        self._computed = self._flow.downstream([*model.graph.inputs, *_outputs(layers)])
        precisions = {text: target.precision(text) for text in {precision, *self._overridden.values()} - {"float"}}
        for node in self._flow.nodes:
            self._choose(node, precisions.get(self._overridden.get(node, precision)))
        self._raise_first_and_last_layers()
        self._raise_smallest_layers(layers)
        self._fall_back([node for node in self.choices if node.name in in_float])
        if target.whole_graph:
            self._settle_whole_graph(model, layers)
            return
        self._drop_followers_fed_floats()
        plans_for_cpu = self._backend.plans_for_cpu
        self._drop_followers_that_lead_nowhere(self._max_pools_after_convs() if plans_for_cpu else set())
        if plans_for_cpu:
            self._fall_back_lone_depthwise_layers()

    def _choose(self, node: ir.Node, precision: Precision | None) -> None:
        is_float16 = precision is not None and precision.is_float16
        if fused_weight_count(node) and not is_float16:
            self._leave_float(node, "it is a fused com.microsoft op")
        elif any(value in self._exact for value in node.outputs):
            self.left_out[node] = Platform.SHAPE, "it feeds a shape, an index or a mask"
        elif not any(value in self._computed for value in node.outputs):
            self.left_out[node] = Platform.SHAPE, FROM_CONSTANTS
        elif is_float16:
            self.left_out[node] = Platform.FLOAT16, "the precision is fp16"
        elif precision is None:
            # The fallback and the search write late overrides too, which the user never gave.
            cause = "mixed precision" if node in self._overridden_late else "an override"
            self._leave_float(node, f"{cause} keeps it in float")
        else:
            rules = [rule for rule in self._target.rules if node.op_type in rule.ops and not node.domain]
            rule = next((rule for rule in rules if self._misfit(node, rule, precision) is None), None)
            if isinstance(fitted := rule and self._backend.fitted_rule(node, rule), str):
                self._leave_float(node, fitted)
            elif (rule := fitted) is not None:
                choice = Choice(rule, precision, skip=self._skip(node) if "skip" in rule.ports else None)
                if is_op(node, "Gather") and node not in self._overridden:
                    choice = choice.with_min_bits(self._target.table_bits)
                self.choices[node] = self._with_fusion(node, choice.with_min_bits(rule.least_bits))
            else:
                misfit = self._misfit(node, rules[-1], precision) if rules else None
                self._leave_float(node, misfit or f"the {self._target.name} target has no integer form of this op")

    def _misfit(self, node: ir.Node, rule: Rule, precision: Precision) -> str | None:
        weights = weight_indices(node)
        if "weight" in rule.ports:
            if not weights:
                return "it has no constant float weight"
            if rule.blocks and precision.activation_bits is not None:
                return "blocks are for precisions that leave activations in float"
            if rule.blocks and block_axis(node, self._target.weights.block_size) is None:
                return "its weight does not fill whole blocks"
            if rule.is_only_dynamic(node.op_type):
                return self._recurrent_misfit(node, precision)
            needs_right = "input" in rule.ports and self._target.integer_kernels
            return "its weight is the left operand" if needs_right and weights != [1] else None
        if precision.activation_bits is None:
            return "this precision leaves activations in float"
        if "skip" in rule.ports and self._skip(node) is None:
            return "it does not add a skip connection to a quantized Conv"
        if rule.constraint == "same_as_input" and not ops.is_passive(node):
            return "it interpolates between values"
        if self._target.integer_kernels and breaks_integer_pool(node):
            return "the integer kernel cannot pool with these attributes"
        if self._target.integer_kernels and node.op_type == "Resize" and "axes" in node.attributes:
            return "the integer kernel cannot resize chosen axes"
        if not self._target.whole_graph and any(value.is_initializer() for value in activations(node)):
            return "one operand is a constant"
        is_float = all(value.dtype == ir.DataType.FLOAT for value in (*activations(node), *node.outputs))
        return None if is_float else "not all of its tensors are float"

    def _recurrent_misfit(self, node: ir.Node, precision: Precision) -> str | None:
        if input_at(node, 4) is not None:
            return "padding beyond sequence_lens would set the integer kernel's scale"
        bits, target = precision.activation_bits, self._target
        has_bytes = bits is not None and policy_of(target.activations, bits, precision.is_float8) == DYNAMIC_FORMAT
        fits = weight_indices(node) == [1, 2] and has_bytes and target.weights.symmetric
        return None if fits else "the integer kernel takes constant weights and unsigned 8-bit inputs"

    def _skip(self, add: ir.Node) -> int | None:
        """Return the input that skips a Conv, whose kernel can then fuse the Add."""
        for index, value in enumerate(activations(add)):
            layer = value.producer()
            if layer in self.choices and is_op(layer, "Conv") and only_consumer(value) is add:
                return 1 - index if self.choices[layer].covers("input") else None
        return None

    def _with_fusion(self, node: ir.Node, choice: Choice) -> Choice:
        output = node.outputs[0]
        if not choice.covers("output") or len(output.uses()) != 1 or output.is_graph_output():
            return choice
        (after,) = output.consumers()
        fuses = (
            after.op_type in choice.rule.fuses
            and after.graph is node.graph
            and self._overridden.get(after) != "float"
            and all(bound is None or bound is output or bound.is_initializer() for bound in after.inputs)
            and (after.op_type == "Add" or after.inputs[0] is output)
        )
        return dataclasses.replace(choice, fused=after) if fuses else choice

    def _raise_first_and_last_layers(self) -> None:
        bits = self._target.edge_bits
        if bits is None:
            return
        # An override of one layer must not change the bit width of another.
        layers = [node for node in self._flow.nodes if weight_indices(node)]
        room = self._target.edge_share * sum(map(layer_weight_count, layers))
        layers = [node for node in layers if node in self.choices or node in self._overridden]
        after_a_layer = self._flow.downstream(_outputs(layers))
        before_a_layer = self._flow.upstream(value for node in layers for value in activations(node))
        for node in sorted(layers, key=layer_weight_count):
            is_inner = not after_a_layer.isdisjoint(activations(node)) and not before_a_layer.isdisjoint(node.outputs)
            if is_inner or node in self._overridden or self.choices[node].rule.blocks:
                continue
            raised = self.choices[node].with_min_bits(bits, bits)
            if raised != self.choices[node] and (room := room - layer_weight_count(node)) >= 0:
                self.choices[node] = raised

    def _raise_smallest_layers(self, layers: list[ir.Node]) -> None:
        """They hardly add to the file, and have too few weights for one's rounding error to make up for another's."""
        room = self._target.small_share * sum(map(layer_weight_count, layers))
        for node in sorted(layers, key=layer_weight_count):
            if (room := room - layer_weight_count(node)) < 0:
                break
            if node in self.choices and node not in self._overridden and self.choices[node].covers("input"):
                self.choices[node] = self.choices[node].with_min_bits(self._target.edge_bits)

    def _fall_back(self, nodes: Iterable[ir.Node]) -> None:
        """Compute in float, with any weight still stored quantized."""
        for node in nodes:
            choice = self.choices[node]
            if choice.covers("weight"):
                precision = dataclasses.replace(choice.precision, activation_bits=None)
                self.choices[node] = Choice(choice.rule, precision, falls_back=True)
            else:
                self._leave_float(node, SLOWER_IN_INTEGERS)

    def _settle_whole_graph(self, model: ir.Model, layers: list[ir.Node]) -> None:
        """Masked scores, a Softmax and a detector's decoding need more than 8 bits, and cannot stay in float."""
        for fused in [choice.fused for choice in self.choices.values() if choice.fused is not None]:
            self.choices.pop(fused, None)
        if not any(text.endswith("a16") for text in self._target.precisions):
            return
        found = maskings(model)
        masked = {item.node.outputs[0] for item in found}
        wide = masked | mask_values(model, found)
        before_a_layer = self._flow.upstream(value for node in layers for value in activations(node))
        for node, choice in self.choices.items():
            is_wide = node.outputs[0] in wide or is_op(node, "Softmax")
            if (is_wide or before_a_layer.isdisjoint(node.outputs)) and not (
                choice.is_anchor or node in self._overridden
            ):
                self.choices[node] = choice.with_min_bits(None, 16)

    def _drop_followers_fed_floats(self) -> None:
        anchors = [node for node, choice in self.choices.items() if choice.is_anchor and choice.covers("input")]
        quantized_anyway = {value for node in anchors for value in activations(node)}
        quantized: set[ir.Value] = set()
        for node, choice in list(self.choices.items()):
            inputs = activations(node)
            all_integers = all(value in quantized or value in quantized_anyway for value in inputs)
            if not choice.is_anchor and not (all_integers and any(value in quantized for value in inputs)):
                self._leave_float(node, "it is fed floats, so rounding would only add cost and error")
            elif choice.covers("output"):
                quantized.update((choice.fused or node).outputs)

    def _max_pools_after_convs(self) -> set[ir.Node]:
        """In integers they round nothing, and leave fewer values to convert."""
        convs = ((node, choice) for node, choice in self.choices.items() if is_op(node, "Conv"))
        results = ((choice.fused or node).outputs[0] for node, choice in convs if choice.covers("output"))
        return {pool for pool in map(only_consumer, results) if pool is not None and is_op(pool, "MaxPool")}

    def _drop_followers_that_lead_nowhere(self, kept: set[ir.Node]) -> None:
        """This is what keeps the decoding tail of a detector in float."""
        read_as_integers: set[ir.Value] = set()
        for node, choice in reversed(list(self.choices.items())):
            is_read = node in kept or not read_as_integers.isdisjoint((choice.fused or node).outputs)
            if not (choice.is_anchor or is_read):
                self._leave_float(node, "no quantized op reads its result")
            elif choice.covers("input"):
                read_as_integers.update(activations(node))

    def _fall_back_lone_depthwise_layers(self) -> None:
        """Between float ops, a depthwise Conv does too little work to pay for its Q and DQ."""
        layers = [node for node, choice in self.choices.items() if choice.is_anchor and choice.covers("input")]
        if all(map(_is_depthwise, layers)):
            return
        made = {
            value
            for node, choice in self.choices.items()
            if choice.covers("output")
            for value in (choice.fused or node).outputs
        }
        read = {value for node, choice in self.choices.items() if choice.covers("input") for value in activations(node)}
        for node in filter(_is_depthwise, layers):
            choice = self.choices[node]
            is_lone = made.isdisjoint(activations(node)) and read.isdisjoint((choice.fused or node).outputs)
            if is_lone and choice.covers("output"):
                self._fall_back([node])

    def _leave_float(self, node: ir.Node, reason: str) -> None:
        self.choices.pop(node, None)
        self.left_out[node] = Platform.FLOAT, reason


def activations(node: ir.Node) -> list[ir.Value]:
    return [value for index in activation_indices(node) if (value := node.inputs[index]) is not None]


def fused_weight_count(node: ir.Node) -> int:
    """Count the float weights of an op that ONNX Runtime's optimizer fused. No target quantizes those."""
    is_fused = node.domain == "com.microsoft" and node.op_type.startswith(_FUSED_LAYERS)
    return stored_size(node.inputs) if is_fused else 0


def _is_depthwise(node: ir.Node) -> bool:
    shape = operand(node, 1).shape if node.op_type == "Conv" else None
    return shape is not None and shape[1] == 1 and node.attributes.get_int("group", 1) > 1


def _outputs(nodes: Iterable[ir.Node]) -> list[ir.Value]:
    return [value for node in nodes for value in node.outputs]


def _exact_values(flow: Flow) -> set[ir.Value]:
    """Return what feeds a shape, an index or a mask, back to the nearest layer or decision."""

    def must_be_exact_too(edge: Edge) -> bool:
        return edge.node.op_type not in _DECISIONS and not weight_indices(edge.node)

    operands = (edge.source for edge in flow.edges if edge.role in (Role.SHAPE, Role.INDEX, Role.MASK))
    return flow.upstream(operands, must_be_exact_too)
