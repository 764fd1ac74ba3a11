"""The speed of small and unusual graphs with random weights, beside ONNX Runtime's two quantizers."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from benchmarks.result_files import conditions, save
from benchmarks.workspace import Workspace, emptied, parser_for, required

_SAMPLES, _SECONDS = 64, 2.0
_PEERS = "ort-static", "ort-dynamic"

Graph = tuple[str, list[int], dict[str, tuple[int, ...]]]  # Its nodes, the shape of a sample, and those of its weights.


def _convolutions(sample: list[int], widths: list[int]) -> Graph:
    axes, text, weights = len(sample) - 1, "h0 = Identity(x)", {}
    for index, (inputs, outputs) in enumerate(zip([sample[0], *widths], widths, strict=False)):
        text += f" c{index} = Conv<pads={[1] * 2 * axes}>(h{index}, w{index}) r{index} = Relu(c{index})"
        text += f" h{index + 1} = MaxPool<kernel_shape={[2] * axes}, strides={[2] * axes}>(r{index})"
        weights[f"w{index}"] = outputs, inputs, *[3] * axes
    return f"{text} y = GlobalAveragePool(h{len(widths)})", sample, weights


def _recurrent(op_type: str, gates: int) -> Graph:
    text = f"t = Transpose<perm=[1,0,2]>(x) s = {op_type}<hidden_size=256>(t, w, r) y = MatMul(s, v)"
    return text, [40, 80], {"w": (1, gates * 256, 80), "r": (1, gates * 256, 256), "v": (256, 256)}


_GRAPHS: dict[str, Callable[[], Graph]] = {
    "Narrow CNN, 96 x 96": lambda: _convolutions([1, 96, 96], [8, 12, 24]),
    "Conv3d net, 16 x 32 x 32": lambda: _convolutions([1, 16, 32, 32], [8, 16, 32]),
    "Wide Conv3d net, 8 x 16 x 16": lambda: _convolutions([16, 8, 16, 16], [64, 128]),
    "LSTM, 256 wide": lambda: _recurrent("LSTM", 4),
    "GRU, 256 wide": lambda: _recurrent("GRU", 3),
}


def _write(graph: Graph, folder: Path) -> None:
    (text, sample, weights), chance = graph, np.random.default_rng(0)
    header = f'<ir_version: 8, opset_import: ["" : 17]> g (float[N,{str(sample)[1:]} x) => (float[] y)'
    model = onnx.parser.parse_model(f"{header} {{ {text} }}")
    for name, shape in weights.items():
        values = chance.normal(size=shape) / np.sqrt(np.prod(shape[1:]) if shape[0] > 1 else shape[-1])
        model.graph.initializer.append(onnx.numpy_helper.from_array(values.astype(np.float32), name))
    onnx.save(onnx.shape_inference.infer_shapes(model), folder / "model.onnx")
    samples = chance.standard_normal((_SAMPLES, *sample), np.float32)
    np.savez(folder / "data.npz", x=samples)
    np.savez(folder / "one.npz", x=samples[:1])


def measure(workspace: Workspace, title: str, folder: Path) -> dict[str, Any]:
    _write(_GRAPHS[title](), folder)
    source, data = folder / "model.onnx", folder / "data.npz"
    settings = {"model.path": source, "data.path": data}
    ours = workspace.job("ours.quantize", folder / "ours.json", settings=settings, output_dir=folder / "quantmill")
    metrics, files = required(ours, title)["metrics"], {"float": source, "ours": folder / "quantmill" / "model.onnx"}
    for peer in _PEERS:
        files[peer] = folder / f"{peer}.onnx"
        given = dict(tool=peer, model=source, samples=data, batch_size=8, transformer=False, preprocess=False)
        required(workspace.job("peers.quantize", folder / f"{peer}.json", output=files[peer], **given), peer)
    timing = workspace.job(
        "running.latency", folder / "ms.json", files=files, sample=folder / "one.npz", seconds=_SECONDS
    )
    ms = required(timing, "Timing")["ms"]
    speeds = {name.replace("-", "_"): ms["float"] / ms[name] for name in ("ours", *_PEERS)}
    return {"graph": title, "smaller": metrics["size_ratio"], "integer_share": metrics["integer_share"], **speeds}


def main() -> None:
    workspace = Workspace(options := parser_for(__doc__, needs_zoo=False).parse_args())
    rows = [measure(workspace, title, emptied(options.work / "small_graphs")) for title in _GRAPHS]
    save(options.results / "small_graphs.json", rows, conditions())


if __name__ == "__main__":
    main()
