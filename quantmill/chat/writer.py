"""Writes a decoder's folder with MatMulNBits and GatherBlockQuantized in place of its layers and embeddings."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from quantmill.chat.float_graph import read_float
from quantmill.chat.folder import GENAI_CONFIG, ExportFolder
from quantmill.chat.input_scaling import divide
from quantmill.chat.layers import Layer, layers_of
from quantmill.chat.packed import TENSORS, PackedWeights
from quantmill.chat.rotary_tables import compute_rotary_tables
from quantmill.graph import save_onnx
from quantmill.graph.editor import Editor, input_at, retype, set_attributes
from quantmill.graph.io.annotations import strip_annotations
from quantmill.graph.io.hub import companions, read_config
from quantmill.graph.nodes import name_of
from quantmill.graph.passes.dead_code import remove_dead_code
from quantmill.graph.passes.fused_ops import CONTRIB

_SINGLE_FILE_BYTES = 1 << 27  # Writing one file takes three times its size in memory.
_INT8_KERNEL = 4  # The accuracy level at which the kernel quantizes its input, block by block, to 8 bits.


def write_folder(source: ExportFolder, weights: PackedWeights, path: Path) -> ExportFolder:
    """A layer whose matrix is not among `weights` stays in float."""
    for name in source.graphs:
        model = read_float(source.path / name)
        writer = _Writer(model, weights)
        writer.write([layer for layer in layers_of(model) if layer.matrix.key in weights])
        compute_rotary_tables(model)
        remove_dead_code(model)
        strip_annotations(model)
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        save_onnx(model, path / name, single_file_limit=_SINGLE_FILE_BYTES)
    copy_companions(source.path, path)
    return ExportFolder(path, source.graphs)


def copy_companions(source: Path, path: Path) -> None:
    """A GenAI folder that was made for an accelerator becomes one for the CPU."""
    for file in companions(source):
        shutil.copyfile(file, path / file.name)
    config = read_config(path / GENAI_CONFIG)
    if (options := config.get("model", {}).get("decoder", {}).get("session_options", {})).get("provider_options"):
        options["provider_options"] = []
        (path / GENAI_CONFIG).write_text(json.dumps(config, indent=4), encoding="utf-8")


class _Writer:
    def __init__(self, model: ir.Model, weights: PackedWeights) -> None:
        self._editor, self._weights = Editor(model), weights
        self._stored: dict[str, list[ir.Value]] = {}
        model.opset_imports.setdefault(CONTRIB, 1)

    def write(self, layers: list[Layer]) -> None:
        scaled: dict[ir.Value, tuple[np.ndarray, list[ir.Node]]] = {}
        for layer in layers:
            if (factors := self._weights[layer.matrix.key].input_scales) is not None:
                scaled.setdefault(layer.input, (factors.numpy(), []))[1].append(layer.node)
            self._write_layer(layer)
        for value, (divisors, consumers) in scaled.items():
            divide(self._editor, value, divisors, consumers)

    def _write_layer(self, layer: Layer) -> None:
        node, (inputs, outputs), form = layer.node, layer.matrix.shape, self._weights[layer.matrix.key].format
        values, scales, zero_points = self._operands(layer)
        bias = input_at(node, 2)
        node.attributes.clear()
        if layer.is_embedding:
            shape = self._editor.constant(f"{node.name}_shape", np.array([outputs, -1]))
            rows = self._at_start("Reshape", [values, shape])
            retype(node, "GatherBlockQuantized", [rows, layer.input, scales, zero_points], CONTRIB)
            set_attributes(node, gather_axis=0, quantize_axis=1)
        else:
            retype(node, "MatMulNBits", [layer.input, values, scales, zero_points], CONTRIB)
            set_attributes(node, K=inputs, N=outputs, accuracy_level=_INT8_KERNEL)
        set_attributes(node, bits=form.bits, block_size=form.block_size)
        if bias is not None:
            self._editor.append(node.outputs[0], "Add", [bias])

    def _operands(self, layer: Layer) -> list[ir.Value]:
        """A matrix is stored once, however many layers read it. The runtime widens the scales as it loads."""
        if (key := layer.matrix.key) not in self._stored:
            values, scales, zero_points = (self._lazy(layer, part) for part in TENSORS)
            self._stored[key] = [values, self._at_start("Cast", [scales], to=int(ir.DataType.FLOAT)), zero_points]
        return self._stored[key]

    def _lazy(self, layer: Layer, part: str) -> ir.Value:
        read = partial(_part, self._weights, layer.matrix.key, part)
        tensor = read()
        name = f"{name_of(layer.matrix.value)}_{part}"
        return self._editor.constant(name, ir.LazyTensor(read, tensor.dtype, ir.Shape(tensor.shape.numpy())))

    def _at_start(self, op_type: str, inputs: list[ir.Value], **attributes: int) -> ir.Value:
        """In the main graph, where both branches of a merged export can read it."""
        node, graph = self._editor.node(op_type, inputs, name_of(inputs[0]), **attributes), self._editor.model.graph
        graph.insert_before(graph[0], node)
        return node.outputs[0]


def _part(weights: PackedWeights, key: str, part: str) -> ir.Tensor:
    return ir.Tensor(getattr(weights[key], part).numpy())
