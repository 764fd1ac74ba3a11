"""What this processor's 8-bit kernels do."""

from functools import cache

import numpy as np
import onnx_ir as ir

from quantmill.graph.io.writer import to_proto
from quantmill.ort_session import open_session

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
