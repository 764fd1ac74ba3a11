"""ncnn's CPU layers, which are an optional extra. Scores and latency come from the files under ncnn/."""

import dataclasses
import importlib
import importlib.metadata
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from quantmill import ops
from quantmill.backends.base import Backend, Kernel
from quantmill.backends.ncnn_converter import INTERFACE, PARAM, TABLE, WEIGHTS, convert
from quantmill.backends.ncnn_format import read_layers
from quantmill.errors import InputError
from quantmill.executor import TorchExecutor
from quantmill.findings import VerificationError
from quantmill.graph import PreparedModel
from quantmill.graph.analysis.equivalence import agrees
from quantmill.graph.analysis.operands import stored_weight
from quantmill.graph.editor import attribute, constant_of, is_op, nodes_of, operand
from quantmill.graph.io.reader import read_model
from quantmill.ort_session import Runner
from quantmill.quantization import Plan
from quantmill.settings.target import BACKENDS, Rule

_FOLDER = "ncnn"
_TOLERANCE = 0.03  # On Arm, its float layers compute in float16.


@BACKENDS.register("ncnn")
class Ncnn(Backend):
    files = tuple(f"{_FOLDER}/{name}" for name in (PARAM, WEIGHTS, TABLE, INTERFACE))
    unavailable = "ncnn did not run, as it is not installed (pip install ncnn pnnx)"
    quantizes_each_input = True

    def version(self) -> str | None:
        try:
            return f"ncnn {importlib.metadata.version('ncnn')} (pnnx {importlib.metadata.version('pnnx')})"
        except importlib.metadata.PackageNotFoundError:
            return None

    def fitted_rule(self, node: ir.Node, rule: Rule) -> Rule | str:
        weight = stored_weight(operand(node, 1)) if is_op(node, "Conv", "Gemm", "MatMul") else None
        if weight is None:
            return rule
        shape = np.asarray(constant_of(weight)).shape
        if len(shape) != (4 if is_op(node, "Conv") else 2) or attribute(node, "transA"):
            return "ncnn has int8 layers only for 2-D convolutions and dense layers"
        is_grouped = 1 < attribute(node, "group", 1) < shape[0]  # The channels of a group share a scale.
        return dataclasses.replace(rule, per_tensor=True) if is_grouped else rule

    @torch.no_grad()
    def require_runnable(self, model: PreparedModel, feed: Mapping[str, Any]) -> None:
        advice = "If its inputs have free dimensions, fix them with model.shapes, or use another target."
        try:
            results = _Net.converted(model.ir, 0)(feed)
        except VerificationError as error:
            raise InputError(f"{error} {advice}") from error
        for name, expected in TorchExecutor(model).run(feed).items():
            if not agrees(ops.to_numpy(expected), results[name], _TOLERANCE):
                raise InputError(f"Converted by pnnx, the float model gives another '{name}' in ncnn. {advice}")

    def write_files(self, plan: Plan, folder: Path, opset: int | None) -> None:
        convert(read_model(folder / "model.onnx"), folder / _FOLDER)

    def open(self, model: Path, threads: int) -> Runner:
        return _Net.of(model, threads)

    def count_kernels(self, model: Path, feed: Mapping[str, Any]) -> tuple[list[Kernel], int] | None:
        if self.version() is None:
            return None
        kernels = _Net.of(model, 0).int8_kernels(feed)
        in_int8 = {kernel.name for kernel in kernels}
        others = [node for node in nodes_of(read_model(model), "Conv", "Gemm", "MatMul") if node.name not in in_int8]
        return [*kernels, *(Kernel(str(node.name), node.op_type, False, 0) for node in others)], len(kernels)


class _Net:
    def __init__(self, folder: Path, threads: int) -> None:
        self._ncnn = importlib.import_module("ncnn")
        self._interface = json.loads((folder / INTERFACE).read_bytes())
        self._layers = read_layers(folder / PARAM)
        self._net = self._ncnn.Net()
        self._net.opt.num_threads = threads or self._net.opt.num_threads
        self._net.opt.openmp_blocktime = 0  # Spinning threads would starve the session that runs in turn with this.
        if self._net.load_param(str(folder / PARAM)) or self._net.load_model(str(folder / WEIGHTS)):
            raise VerificationError("ncnn cannot load what pnnx made of the model. Its message above says why.")

    @classmethod
    def of(cls, model: Path, threads: int) -> "_Net":
        """An export has its files beside it. A float model, or a variant with more outputs, is converted now."""
        graph, folder = read_model(model), model.with_name(_FOLDER)
        is_exported = model.name == "model.onnx" and any(nodes_of(graph, "DequantizeLinear"))
        return cls(folder, threads) if is_exported and (folder / INTERFACE).is_file() else cls.converted(graph, threads)

    @classmethod
    def converted(cls, model: ir.Model, threads: int) -> "_Net":
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            convert(model, Path(folder))
            return cls(Path(folder), threads)

    def __call__(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        ports = self._interface["outputs"]
        results = [self._outputs(sample) for sample in self._samples(feed)]
        if len(results) == 1:
            return results[0]
        return {
            name: np.concatenate([result[name] for result in results], port["samples_axis"] or 0)
            for name, port in ports.items()
        }

    def int8_kernels(self, feed: Mapping[str, Any]) -> list[Kernel]:
        samples, kernels, nodes = self._samples(feed), [], self._interface["int8_layers"]
        with self._fed(samples[0]) as extractor:
            extractor.set_light_mode(False)
            for layer in (layer for layer in self._layers if layer.name in nodes):
                blob = _extracted(extractor, layer.tops[0])
                places = len(samples) * blob.n * blob.w * blob.h * blob.c // layer.number(0)
                kernels.append(Kernel(nodes[layer.name], layer.kind, True, places * layer.weight_count))
        return kernels

    def _samples(self, feed: Mapping[str, Any]) -> list[dict[str, np.ndarray]]:
        axes = {name: port["samples_axis"] for name, port in self._interface["inputs"].items()}
        count = max([1, *(feed[name].shape[axis] for name, axis in axes.items() if axis is not None)])
        return [
            {
                name: feed[name] if axis is None else feed[name].take([at], axis, mode="wrap")
                for name, axis in axes.items()
            }
            for at in range(count)
        ]

    def _fed(self, sample: Mapping[str, np.ndarray]) -> Any:
        extractor = self._net.create_extractor()
        for name, port in self._interface["inputs"].items():
            array = np.ascontiguousarray(sample[name], np.float32 if sample[name].dtype.kind == "f" else np.int32)
            extractor.input(port["blob"], self._ncnn.Mat(array, batch_index=port["batch_index"]).clone())
        return extractor

    def _outputs(self, sample: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        with self._fed(sample) as extractor:
            blobs = {name: _extracted(extractor, port["blob"]) for name, port in self._interface["outputs"].items()}
            return {
                name: np.array(blobs[name].numpy(batch_index=port["batch_index"]), port["type"])
                for name, port in self._interface["outputs"].items()
            }


def _extracted(extractor: Any, blob: str) -> Any:
    status, result = extractor.extract(blob)
    if status or result.empty():
        raise VerificationError(f"ncnn cannot compute the blob '{blob}' of the converted model (status {status}).")
    return result
