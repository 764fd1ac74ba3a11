"""The linear ops whose weights a plan quantizes."""

from dataclasses import dataclass

from quantmill.quantization import OperationQuantizationConfig, Plan, TensorQuantizationConfig
from quantmill.stages.linear_ops import LinearOp, as_linear_op


@dataclass(frozen=True, eq=False)
class Layer(LinearOp):
    operation: OperationQuantizationConfig

    @property
    def config(self) -> TensorQuantizationConfig:
        return self.operation.inputs[1].dominated_by


def layers_of(plan: Plan) -> list[Layer]:
    return [
        Layer(op.node, op.weight, op.output_axis, operation)
        for operation in plan.operations.values()
        if (op := as_linear_op(operation.node)) is not None and operation.inputs[1].scale is not None
    ]
