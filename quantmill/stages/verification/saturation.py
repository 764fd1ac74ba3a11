"""x86 without VNNI adds two products of uint8 and int8 in 16 bits, which full-range weights overflow."""

from functools import cache

import numpy as np
import onnx_ir as ir

from quantmill.graph.editing import Editor, input_at, is_op, nodes_of, operand, replace_input
from quantmill.graph.operands import weight_indices
from quantmill.graph.saving import to_proto
from quantmill.numerics import Policy
from quantmill.quantization import Plan
from quantmill.runtime import open_session
from quantmill.settings import Target

_PROBE_SHAPE = (16, 16)


@cache
def processor_saturates() -> bool:
    """Ask the kernel itself: a virtual machine may hide instructions that the processor's name suggests."""
    codes, products = ir.val("codes", ir.DataType.UINT8, _PROBE_SHAPE), ir.val("products", ir.DataType.INT32)
    weights = ir.val("weights", const_value=ir.tensor(np.full(_PROBE_SHAPE, 127, np.int8)))
    node = ir.node("MatMulInteger", [codes, weights], outputs=[products])
    graph = ir.Graph([codes], [products], nodes=[node], initializers=[weights], opset_imports={"": 13}, name="probe")
    session = open_session(to_proto(ir.Model(graph, ir_version=7)).SerializeToString())
    (result,) = session.run(None, {"codes": np.full(_PROBE_SHAPE, 255, np.uint8)})
    return bool((result != 255 * 127 * _PROBE_SHAPE[0]).any())


def can_saturate(plan: Plan, target: Target) -> bool:
    """Whether this processor would run one of the plan's layers on a kernel that can saturate."""
    has_wide_products = any(
        operation.reads_integers
        and operation.inputs[0].policy.bits == 8
        and 2 * 255 * _largest_signed_code(operation.inputs[index].policy) > 2**15
        for operation in plan.operations.values()
        for index in weight_indices(operation.node)
    )
    return has_wide_products and target.runtime != "tensorrt" and processor_saturates()


def _largest_signed_code(policy: Policy) -> int:
    return max(-policy.qmin, policy.qmax) if policy.signed else 0


def remedy_for_saturation(target: Target) -> str:
    return "target=onnxruntime-avx2" if target.runtime == "onnxruntime" else "target.weights.limits=[-64,63]"


def make_weights_unsigned(model: ir.Model) -> None:
    """Shift int8 weights into uint8, whose slower kernels give on any processor what int8's give with VNNI.

    The runtime's own switch for this, `session.x64quantprecision`, skips bodies and fails on shared zero points.
    """
    editor, stored = Editor(model), dict[ir.Value, ir.Value]()
    for node in nodes_of(model, "DequantizeLinear", "MatMulInteger"):
        codes, zero_point = (1, 3) if is_op(node, "MatMulInteger") else (0, 2)
        offset = input_at(node, zero_point)
        is_activation = is_op(operand(node, codes).producer(), "QuantizeLinear")
        if offset is not None and offset.dtype == ir.DataType.INT8 and not is_activation:
            for index in (codes, zero_point):
                value = operand(node, index)
                if value.const_value is None:
                    node.replace_input_with(index, _shifted_on_load(editor, node, value))
                    continue
                if value not in stored:
                    stored[value] = editor.constant(f"{value.name}_unsigned", _shifted(value.const_value))
                replace_input(node, index, stored[value])


def _shifted(codes: ir.TensorProtocol) -> ir.LazyTensor:
    return ir.LazyTensor(
        lambda: ir.Tensor(np.asarray(codes.numpy().view(np.uint8) ^ 128)),
        ir.DataType.UINT8,
        ir.Shape(codes.shape.numpy()),
    )


def _shifted_on_load(editor: Editor, reader: ir.Node, codes: ir.Value) -> ir.Value:
    """For codes behind a Cast or a Transpose. The runtime folds all of it, but slowly in a large graph."""
    wide = editor.before(reader, "Cast", [codes], to=int(ir.DataType.INT32))
    shifted = editor.before(reader, "Add", [wide, editor.constant("shift", np.array(128, np.int32))])
    return editor.before(reader, "Cast", [shifted], to=int(ir.DataType.UINT8))
