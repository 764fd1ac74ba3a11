"""Runners for the float model and the exported file, and the variants of a model that they need."""

import tempfile
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from quantmill.backends import Backend, backend_of
from quantmill.data import Samples
from quantmill.graph import PreparedModel, SourceModel, clone_model, save_onnx
from quantmill.graph.analysis.compared_tensors import compared_names
from quantmill.graph.analysis.selections import Selections, held_names, holding
from quantmill.graph.editor import Editor, input_at, is_op, operand, replace_input
from quantmill.graph.io.inline_weights import MAX_PARSED_BYTES
from quantmill.graph.io.reader import read_model
from quantmill.graph.nodes import name_of
from quantmill.graph.passes.downcast import emulate_float16
from quantmill.ort_session import Runner, blaming_samples, open_session, processor_saturates, runner_of, session_options
from quantmill.settings import Target

# By op type: the inputs that may hold a weight's quantized values, and their zero point.
_WEIGHTS = {"DequantizeLinear": [(0, 2)], "MatMulInteger": [(1, 3)], "DynamicQuantizeLSTM": [(1, 9), (2, 11)]}


def float_runner(
    model: PreparedModel, source: SourceModel, load_float: Callable[[], PreparedModel] | None = None
) -> Runner:
    """Its results also hold the compared tensors, the selections and the noise."""
    inner = _inside(model, [*compared_names(model.ir), *held_names(model.ir)])
    if not inner:
        options = session_options(optimize=not source.has_qdq)
        return blaming_samples(runner_of(open_session(source.loaded_from, options)))
    own = read_model(source.loaded_from) if source.has_qdq else None
    if own and set(inner) <= {value.name for node in own.graph for value in node.outputs}:
        return blaming_samples(runner_of(session_exposing(own, inner, exact=True)))
    return blaming_samples(runner_of(session_exposing((load_float() if load_float else model).ir, inner)))


def exported_runners(
    model: PreparedModel, target: Target, exported: Path, samples: Samples | None = None
) -> tuple[Runner, Runner | None]:
    """Return the file with the float model's selections and noise, and, if it makes selections, with its own.

    Both are fed the held values beside the inputs.
    """
    selections, inner = Selections(model.ir), _inside(model, compared_names(model.ir))
    held, noise = selections.held_names, selections.noise_names
    backend = backend_of(target, samples)
    run_held = _open(model, backend, exported, inner, held)
    if held == noise:
        return run_held, None
    run, own = _open(model, backend, exported, [], noise), set(held) - set(noise)
    return run_held, lambda feed: run({name: value for name, value in feed.items() if name not in own})


def scoring_runner(backend: Backend, exported: Path) -> Runner:
    """Return the file as it is, for its accuracy and not for its time."""
    return _open(None, backend, exported, [], [])


def _open(model: PreparedModel | None, backend: Backend, exported: Path, inner: list[str], fed: list[str]) -> Runner:
    """A file for other hardware must not be blamed for the shortcuts that ONNX Runtime takes on this one."""
    exact, variant = not backend.is_served_here(), read_model(exported)
    is_emulated = not backend.has_own_runtime() and emulate_float16(variant)
    if not (inner or fed or exact or is_emulated):
        del variant
        return backend.open(exported, 0)
    if model is not None:
        _make_inputs(variant, model.ir, fed)
    if backend.has_own_runtime():
        folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        save_onnx(_exposing(variant, inner), Path(folder.name, exported.name))
        run = backend.open(Path(folder.name, exported.name), 0)
        weakref.finalize(run, folder.cleanup)  # A runtime may read the file only when it first runs.
    else:
        run = runner_of(session_exposing(variant, inner, exact=exact))
    return lambda feed: holding(run(feed), feed, fed)


def _inside(model: PreparedModel, names: list[str]) -> list[str]:
    outputs = {value.name for value in model.ir.graph.outputs}
    return [name for name in names if name not in outputs]


def session_exposing(
    model: ir.Model, inner: Sequence[str], *, exact: bool = False, runs_once: bool = False
) -> ort.InferenceSession:
    """With `exact`, no kernel saturates, and MatMulNBits does not quantize its float input."""
    model = _exposing(model, inner)
    options = session_options()
    options.enable_cpu_mem_arena = not runs_once  # Results would keep the whole arena alive.
    if exact:
        options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
        if processor_saturates():
            make_weights_unsigned(model)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        save_onnx(model, Path(folder, "exposed.onnx"), single_file_limit=MAX_PARSED_BYTES)
        return open_session(Path(folder, "exposed.onnx"), options)


def _exposing(model: ir.Model, inner: Sequence[str]) -> ir.Model:
    model = clone_model(model)
    values = {name_of(value): value for node in model.graph for value in node.outputs}
    model.graph.outputs.extend(values[name] for name in inner if not values[name].is_graph_output())
    return model


def _make_inputs(model: ir.Model, source: ir.Model, names: list[str]) -> None:
    """Have the consumers of these values read graph inputs of the same names. `source` knows their types."""
    own, typed = ({value.name: value for node in item.graph for value in node.outputs} for item in (model, source))
    for name in names:
        fed = ir.Value(name=name, type=typed[name].type, shape=typed[name].shape)
        if (value := own.get(name)) is not None:
            for node, index in list(value.uses()):
                node.replace_input_with(index, fed)
            value.name = f"{name}_computed"
        model.graph.inputs.append(fed)


def make_weights_unsigned(model: ir.Model) -> None:
    """Shift int8 weights into uint8, whose slower kernels give on any processor what int8's give with VNNI.

    The runtime's own switch for this, `session.x64quantprecision`, skips subgraphs and fails on shared zero points.
    """
    editor, stored = Editor(model), dict[ir.Value, ir.Value]()
    weights = [(node, *places) for node in model.graph.all_nodes() for places in _WEIGHTS.get(node.op_type, ())]
    for node, quantized, zero_point_index in weights:
        zero_point = input_at(node, zero_point_index)
        is_activation = is_op(operand(node, quantized).producer(), "QuantizeLinear")
        if zero_point is not None and zero_point.dtype == ir.DataType.INT8 and not is_activation:
            for index in (quantized, zero_point_index):
                value = operand(node, index)
                if value.const_value is None:
                    node.replace_input_with(index, _shifted_on_load(editor, node, value))
                    continue
                if value not in stored:
                    stored[value] = editor.constant(f"{value.name}_unsigned", _shifted(value.const_value))
                replace_input(node, index, stored[value])


def _shifted(quantized: ir.TensorProtocol) -> ir.LazyTensor:
    return ir.LazyTensor(
        lambda: ir.Tensor(np.asarray(quantized.numpy().view(np.uint8) ^ 128)),
        ir.DataType.UINT8,
        ir.Shape(quantized.shape.numpy()),
    )


def _shifted_on_load(editor: Editor, consumer: ir.Node, quantized: ir.Value) -> ir.Value:
    """For values behind a Cast or a Transpose. The runtime folds all of it, but slowly in a large graph."""
    wide = editor.before(consumer, "Cast", [quantized], to=int(ir.DataType.INT32))
    shifted = editor.before(consumer, "Add", [wide, editor.constant("shift", np.array(128, np.int32))])
    return editor.before(consumer, "Cast", [shifted], to=int(ir.DataType.UINT8))
