"""From an ONNX model, in float or QDQ, to ncnn's files. pnnx converts the float graph, and knows no encodings."""

import bisect
import hashlib
import importlib
import importlib.util
import json
import re
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from quantmill import ops
from quantmill.backends.ncnn_format import (
    Int8,
    Layer,
    as_inner_product,
    calibration_table,
    read_layers,
    read_weights,
    store_in_int8,
    write_layers,
)
from quantmill.backends.qdq.activations import OPAQUE_COPY
from quantmill.errors import InputError
from quantmill.findings import some_of
from quantmill.graph import clone_model, save_onnx
from quantmill.graph.analysis.operands import activation_bounds, permutation, stored_weight, weight_indices
from quantmill.graph.editor import (
    Editor,
    attribute,
    constant_of,
    input_at,
    is_op,
    nodes_of,
    operand,
    rank_of,
    set_attributes,
)
from quantmill.graph.io.fixed_shapes import fed_inputs
from quantmill.graph.nodes import name_of, subgraphs
from quantmill.graph.passes.constant_folding import fold_constants
from quantmill.graph.passes.dead_code import remove_dead_code
from quantmill.graph.passes.fused_ops import split_fused_ops
from quantmill.graph.passes.normal_form import normalize
from quantmill.graph.passes.qdq_removal import remove_qdq
from quantmill.graph.passes.shape_inference import annotate

PARAM, WEIGHTS, TABLE, INTERFACE = "model.param", "model.bin", "model.table", "model.json"
NO_BATCH_AXIS = 233  # ncnn's own mark.

_TRIAL_SIZES = 64, 128  # pnnx runs the graph on two sizes of a free dimension, to see which shapes follow it.
_TYPES = dict(FLOAT="f32", FLOAT16="f16", DOUBLE="f64", INT64="i64", INT32="i32", UINT8="u8", BOOL="bool")
_MIN_ROWS = 16
_SHAPES_ADVICE = "If its inputs have free dimensions, fix them with model.shapes"


def convert(model: ir.Model, folder: Path) -> None:
    """Write the four files into `folder`. Each layer whose input and weight are in symmetric int8 stays so."""
    normalize(model := clone_model(model))
    encodings = _to_float(model)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        layers, script = _converted_layers(model, Path(scratch))
    for layer in layers:
        as_inner_product(layer)
    _assign(layers, model, encodings)
    store_in_int8(layers)
    write_layers(layers, folder / PARAM, folder / WEIGHTS)
    (folder / TABLE).write_text(calibration_table(layers), encoding="utf-8")
    content = _interface(model, script) | {
        "int8_layers": {layer.name: layer.int8.node for layer in layers if layer.int8}
    }
    (folder / INTERFACE).write_text(json.dumps({"format_version": 1, **content}, indent=1) + "\n", encoding="utf-8")


def _to_float(model: ir.Model) -> dict[str, Int8]:
    """Leave plain float ops, with the weights on their grid. Return each integer layer's encodings."""
    editor, found = Editor(model), {}
    for node in nodes_of(model, OPAQUE_COPY):
        if len(node.inputs) == 1:
            editor.bypass(node, [operand(node, 0)])
    for node in nodes_of(model, "QuantizeLinear"):
        clip, scale = operand(node, 0).producer(), _int8_scale(node)
        limit = 127 * scale.max() if scale is not None else np.nan  # Where ncnn saturates by itself.
        if clip is not None and is_op(clip, "Clip") and np.allclose(activation_bounds(clip), (-limit, limit)):
            node.replace_input_with(0, operand(clip, 0))
    for node in nodes_of(model, "Conv", "Gemm", "MatMul"):
        weight = operand(node, 1).producer()
        weight = operand(weight, 0).producer() if weight is not None and is_op(weight, "Transpose") else weight
        scale, scales = _int8_scale(operand(node, 0).producer()), _int8_scale(weight)
        if scale is not None and scales is not None and scale.size == 1:
            found[name_of(node)] = Int8(name_of(node), scale.item(), scales.ravel())
    remove_qdq(model)
    split_fused_ops(model)
    annotate(model)
    fold_constants(model)
    _pool_strided_slices(model)
    _lengthen_tables(model)
    for node in nodes_of(model, "Pad"):  # pnnx knows no default for it.
        set_attributes(node, mode=attribute(node, "mode", "constant"))
    remove_dead_code(model)
    return found


def _pool_strided_slices(model: ir.Model) -> None:
    """ncnn's Crop has no steps. A pool over one pixel has, as in the Focus layer of YOLOv5 and YOLOX."""
    editor = Editor(model)
    for node in nodes_of(model, "Slice"):
        axes, steps = constant_of(input_at(node, 3)), constant_of(input_at(node, 4))
        if steps is None or rank_of(operand(node, 0)) != 4 or steps.min() < 1 or steps.max() == 1:
            continue
        strides = np.ones(4, int)
        strides[np.arange(len(steps)) if axes is None else axes] = steps
        if strides[:2].max() == 1:
            editor.set_constant(node, 4, np.ones_like(steps), "steps")
            editor.append(node.outputs[0], "MaxPool", kernel_shape=[1, 1], strides=strides[2:].tolist())
            node.outputs[0].shape = None


def _lengthen_tables(model: ir.Model) -> None:
    """pnnx runs the graph on small random ids, and crashes on one beyond a table, such as that of token types."""
    editor = Editor(model)
    for node in nodes_of(model, "Gather"):
        table = constant_of(operand(node, 0))
        is_lookup = operand(node, 1).is_graph_input() and not attribute(node, "axis")
        if is_lookup and table is not None and table.ndim == 2 and len(table) < _MIN_ROWS:
            editor.set_constant(node, 0, np.pad(table, ((0, _MIN_ROWS - len(table)), (0, 0))), "table")


def _int8_scale(node: ir.Node | None) -> np.ndarray | None:
    if node is None or not is_op(node, "DequantizeLinear", "QuantizeLinear"):
        return None
    zero_point = constant_of(input_at(node, 2))
    is_symmetric = zero_point is not None and zero_point.dtype == np.int8 and not zero_point.any()
    return constant_of(operand(node, 1)) if is_symmetric else None


def _assign(layers: list[Layer], model: ir.Model, encodings: dict[str, Int8]) -> None:
    """pnnx renames the layers, so they are known by their weights. Those that share one keep their order."""
    by_weight = defaultdict[bytes, list[Int8 | None]](list)
    for node in nodes_of(model, "Conv", "Gemm", "MatMul") if encodings else ():
        if weight_indices(node) == [1] and (rows := _outputs_first(node)) is not None:
            found = encodings.get(name_of(node))
            found = found and found._replace(weight_scales=np.broadcast_to(found.weight_scales, len(rows)))
            by_weight[hashlib.sha256(rows.tobytes()).digest()].append(found)
    for layer in layers:
        if layer.weight_count and (waiting := by_weight[hashlib.sha256(layer.float_weights).digest()]):
            layer.int8 = waiting.pop(0)


def _outputs_first(node: ir.Node) -> np.ndarray | None:
    value = operand(node, 1)
    content, axis = np.asarray(constant_of(stored_weight(value))), ops.weight_axis(node, 1)
    if (transpose := value.producer()) is not None:
        content = content.transpose(permutation(transpose, content.ndim))
    return None if axis is None else np.moveaxis(content, axis, 0)


def batch_names(model: ir.Model) -> set[str | None]:
    """Return the names of the free dimensions that count samples. ncnn runs one at a time."""
    firsts = (value.shape[0] for value in fed_inputs(model) if value.shape)
    return {size.value for size in firsts if isinstance(size, ir.SymbolicDim)} - {None, "?"}


def _trial_shapes(model: ir.Model, free: int) -> str:
    shapes, batch = [], batch_names(model)
    for value in fed_inputs(model):
        if not value.shape or value.dtype is None or value.dtype.name not in _TYPES:
            raise InputError(
                f"ncnn takes tensors of numbers with one or more axes, and '{value.name}' is none. {_SHAPES_ADVICE}."
            )
        axes = enumerate(value.shape)
        sizes = (
            size if isinstance(size, int) else free if axis and size.value not in batch else 1 for axis, size in axes
        )
        shapes.append(f"[{','.join(map(str, sizes))}]{_TYPES[value.dtype.name]}")
    return ",".join(shapes)


def _converted_layers(model: ir.Model, folder: Path) -> tuple[list[Layer], str]:
    """Return the layers, and the script in which pnnx shows how to run them."""
    if branching := [f"{node.op_type} ('{node.name}')" for node in model.graph if subgraphs(node)]:
        raise _no_layer(branching)
    if not _run_pnnx(model, folder):
        node = _first_failing(model)
        raise InputError(
            f"pnnx fails to convert the model for ncnn, first at the {node.op_type} node '{node.name}'. "
            f"{_SHAPES_ADVICE}. Otherwise export it without that op, or use another target."
        )
    _require_known(layers := read_layers(folder / "model.ncnn.param"), model)
    try:
        read_weights(layers, folder / "model.ncnn.bin")
    except ValueError as error:
        raise InputError(f"pnnx wrote a model that quantmill cannot read: {error}. Use another target.") from error
    return layers, (folder / "model_ncnn.py").read_text(encoding="utf-8")


def _run_pnnx(model: ir.Model, folder: Path) -> bool:
    first, second = (_trial_shapes(model, size) for size in _TRIAL_SIZES)
    command = [_pnnx(), "model.onnx", "fp16=0", f"inputshape={first}", *[f"inputshape2={second}"] * (first != second)]
    save_onnx(model, folder / "model.onnx")
    done = subprocess.run(command, cwd=folder, capture_output=True)
    return not done.returncode and (folder / "model_ncnn.py").is_file()


def _first_failing(model: ir.Model) -> ir.Node:
    """pnnx crashes without naming an op, so bisect the graph."""

    def fails(place: int) -> bool:
        part = clone_model(model)
        nodes = list(part.graph)[: place + 1]
        made = [value for node in nodes for value in node.outputs]
        part.graph.outputs[:] = [value for value in made if set(value.consumers()).isdisjoint(nodes)]
        remove_dead_code(part)
        part.graph.inputs[:] = [value for value in part.graph.inputs if value.uses()]
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            return not _run_pnnx(part, Path(folder))

    return model.graph[bisect.bisect_left(range(len(model.graph) - 1), True, key=fails)]


def _pnnx() -> str:
    """Found without an import, which would load torch's exporters."""
    package = importlib.util.find_spec("pnnx")
    if package is None or package.origin is None or importlib.util.find_spec("ncnn") is None:
        raise InputError("target=ncnn needs two more packages to write its files. Run `pip install ncnn pnnx`.")
    return str(Path(package.origin).with_name("pnnx"))


def _require_known(layers: list[Layer], model: ir.Model) -> None:
    """pnnx passes on what it cannot convert, under the op's name in ONNX or in torch."""
    index_of, named = importlib.import_module("ncnn").layer_to_index, []
    for kind in dict.fromkeys(layer.kind for layer in layers if index_of(layer.kind) < 0):
        plain = re.split(r"[.:]", kind)[-1].replace("_", "").lower()
        plain = "cast" if plain == "to" else plain
        nodes = [f"'{node.name}'" for node in model.graph.all_nodes() if node.op_type.lower() == plain]
        named.append(f"{kind} ({some_of(nodes)})" if nodes else kind)
    if named:
        raise _no_layer(named)


def _no_layer(named: list[str]) -> InputError:
    return InputError(
        f"ncnn has no layer for {some_of(named, 10)}. Export the model without those ops, as by leaving its pre- or "
        f"post-processing to your program. {_SHAPES_ADVICE}."
    )


def _interface(model: ir.Model, script: str) -> dict[str, Any]:
    """`batch_index` is the axis that ncnn leaves out of a blob, and `samples_axis` the free one that counts samples."""
    axes, batch = dict(re.findall(r"\b((?:in|out)\d+)\.numpy\([^=\n]*batch_index=(\d+)", script)), batch_names(model)

    def described(value: ir.Value, blob: str) -> dict[str, Any]:
        free = {axis: size.value for axis, size in enumerate(value.shape or ()) if isinstance(size, ir.SymbolicDim)}
        axis = next((axis for axis, name in free.items() if name in batch), 0 if 0 in free else None)
        dtype = (value.dtype or ir.DataType.FLOAT).numpy().name
        return {"blob": blob, "type": dtype, "batch_index": int(axes.get(blob, NO_BATCH_AXIS)), "samples_axis": axis}

    sides = ("inputs", "in", fed_inputs(model)), ("outputs", "out", model.graph.outputs)
    return {
        side: {name_of(value): described(value, f"{prefix}{index}") for index, value in enumerate(values)}
        for side, prefix, values in sides
    }
