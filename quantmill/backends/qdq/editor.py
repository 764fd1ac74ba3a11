"""The graph editor for export, which also stores constants of any quantized type."""

import numpy as np
import onnx_ir as ir
import torch

from quantmill.graph.editor import Editor
from quantmill.graph.io.writer import is_large
from quantmill.quantization import Plan

_LARGEST_SHARED_CONSTANT = 1 << 16


class ExportEditor(Editor):
    def __init__(self, model: ir.Model) -> None:
        super().__init__(model)
        self._small: dict[tuple[ir.DataType, tuple[int, ...], bytes], ir.Value] = {}

    def stored(
        self, hint: str, content: torch.Tensor, dtype: ir.DataType = ir.DataType.FLOAT, *, shared: bool = True
    ) -> ir.Value:
        """Add an initializer. Small equal ones, such as scales, are stored once if they may be `shared`."""
        array = content.detach().numpy()
        if dtype.is_integer():
            byte = np.int8 if dtype.is_signed() else np.uint8
            with np.errstate(invalid="ignore"):  # A run reports NaN weights itself.
                array = array.astype(np.int32 if dtype.bitwidth > 8 else byte)
        tensor = ir.Tensor(array.astype(dtype.numpy(), copy=False), dtype)
        # The runtime's `session.x64quantprecision` fails on an int8 tensor that two layers share.
        if not shared or array.size > _LARGEST_SHARED_CONSTANT or dtype == ir.DataType.INT8:
            return self.constant(hint, tensor)
        key = dtype, array.shape, array.tobytes()
        if key not in self._small:
            self._small[key] = self.constant(hint, tensor)
        return self._small[key]


def put_tuned_floats(plan: Plan, model: ir.Model) -> None:
    """Give a clone of the plan's model the tuned parameters that stay in float."""
    quantized = {value.name for value in plan.rounded_parameters()}
    for name in (plan.tuned.keys() - quantized) & model.graph.initializers.keys():
        model.graph.initializers[name].const_value = ir.Tensor(plan.tuned[name].float().numpy(), name=name)


def halve_exact_floats(plan: Plan, model: ir.Model) -> None:
    """Store in float16 each large float constant that loses nothing by it, as those of a float16 source do."""
    editor = Editor(model)
    for name, value in list(model.graph.initializers.items()):
        tensor = value.const_value
        if (
            name not in plan.model.ir.graph.initializers
            or value.dtype != ir.DataType.FLOAT
            or tensor is None
            or not is_large(tensor)
        ):
            continue
        with np.errstate(over="ignore"):
            halved = tensor.numpy().astype(np.float16)
        if np.array_equal(halved, tensor.numpy()):
            uses = list(value.uses())
            value.const_value, value.dtype = ir.Tensor(halved, name=name), ir.DataType.FLOAT16
            restored = editor.before(model.graph[0], "Cast", [value], to=int(ir.DataType.FLOAT))
            for consumer, index in uses:
                consumer.replace_input_with(index, restored)
