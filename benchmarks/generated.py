"""A residual perceptron of any size, with samples. Its weights go straight to disk, so it can exceed the memory."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

NODES_A_BLOCK = 5
_SAMPLES = 176  # Leaves 128 to calibrate on, beside those held out.


def write_model(folder: Path, blocks: int, width: int) -> dict[str, str]:
    """Write the model and its samples in `folder`, and return the settings that name them."""
    chance = np.random.default_rng(0)
    nodes, weights = [], []
    with (folder / "model.onnx.data").open("wb") as file:

        def weight(name: str, shape: tuple[int, ...], spread: float) -> str:
            values = chance.standard_normal(shape, np.float32) * np.float32(spread)
            tensor = TensorProto(name=name, data_type=TensorProto.FLOAT, dims=shape, data_location=TensorProto.EXTERNAL)
            for key, value in dict(location="model.onnx.data", offset=file.tell(), length=values.nbytes).items():
                tensor.external_data.add(key=key, value=str(value))
            file.write(values.data)
            weights.append(tensor)
            return name

        for block in range(blocks):
            # The way back is narrow enough that the sum over all blocks keeps the size of the input.
            steps = [
                ("MatMul", [weight(f"in{block}", (width, width), width**-0.5)]),
                ("Add", [weight(f"bias{block}", (width,), 0.1)]),
                ("Relu", []),
                ("MatMul", [weight(f"back{block}", (width, width), (width * blocks) ** -0.5)]),
                ("Add", [f"x{len(nodes)}"]),
            ]
            for op, others in steps:
                index = len(nodes)
                nodes.append(helper.make_node(op, [f"x{index}", *others], [f"x{index + 1}"], f"node{index}"))
    first, last = (
        helper.make_tensor_value_info(f"x{at}", TensorProto.FLOAT, ["batch", width]) for at in (0, len(nodes))
    )
    graph = helper.make_graph(nodes, "generated", [first], [last], weights)
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), folder / "model.onnx"
    )
    np.savez(folder / "samples.npz", x0=chance.standard_normal((_SAMPLES, width), np.float32))
    return {"model.path": str(folder / "model.onnx"), "data.path": str(folder / "samples.npz")}
