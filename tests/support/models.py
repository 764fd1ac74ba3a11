"""Small models from ONNX's text format, and the stages run on them."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime as ort

from quantmill.data import open_data
from quantmill.graph import load_model, open_model
from quantmill.graph.io.protos import all_nodes
from quantmill.ort_session import open_session, session_options
from quantmill.settings import (
    CalibrationSettings,
    DataSettings,
    EvalSettings,
    ExportSettings,
    Override,
    Target,
    build,
    choice,
)
from quantmill.stages.calibration import calibrate, collect_statistics, observed_tensors
from quantmill.stages.dispatch import dispatch
from quantmill.stages.export import export
from quantmill.stages.verify import verify

_WORKSPACE = tempfile.TemporaryDirectory(prefix="quantmill-tests-")


def normal(*shape, seed=None, std=1.0):
    generator = np.random.default_rng(shape if seed is None else seed)
    return (std * generator.standard_normal(shape)).astype(np.float32)


def weight(*shape, seed=None):
    """Scaled so that a Conv keeps the size of its input."""
    return normal(*shape, seed=seed, std=np.prod(shape[1:]) ** -0.5)


def model_from(text, opset=17, **constants):
    """Nodes are named after their first output."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1]> {text}')
    for name, array in constants.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    _name_nodes(model.graph)
    return model


def _name_nodes(graph):
    for node in graph.node:
        node.name = node.name or node.output[0].upper()
        for attribute in node.attribute:
            _name_nodes(attribute.g)


def residual_cnn():
    return model_from(
        """g (float[N,3,8,8] x) => (float[N,5] y) {
            c1 = Conv<pads=[1,1,1,1]>(x, w1, b1)
            r1 = Relu(c1)
            p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r1)
            c2 = Conv<pads=[1,1,1,1]>(p, w2, b2)
            a = Add(c2, p)
            r2 = Relu(a)
            m = GlobalAveragePool(r2)
            f = Flatten(m)
            y = Gemm<transB=1>(f, w3, b3)
        }""",
        w1=weight(8, 3, 3, 3),
        b1=normal(8, seed=1, std=0.1),
        w2=weight(8, 8, 3, 3),
        b2=normal(8, seed=2, std=0.1),
        w3=weight(5, 8),
        b3=normal(5, std=0.1),
    )


def images(count=64, seed=0):
    return {"x": normal(count, 3, 8, 8, seed=seed)}


def target_of(target):
    return build(Target, choice("target", target) if isinstance(target, str) else target)


@dataclass
class Case:
    """A model and its data, opened as a run would."""

    proto: onnx.ModelProto
    arrays: dict
    target: str | dict = "onnxruntime"
    precision: str = "w8a8"
    overrides: tuple = ()

    def __post_init__(self):
        self.source = open_model(self.proto, workspace=Path(_WORKSPACE.name))
        self.data = open_data(DataSettings(), EvalSettings(), self.source.interface, 0, source=self.arrays)
        self.feed = next(self.data.verify.batches()).inputs
        self.model = load_model(self.source, self.feed, rewritten=target_of(self.target).rewritten_ops)

    def dispatched(self):
        overrides = [Override(**override) for override in self.overrides]
        return dispatch(self.model, target_of(self.target), self.precision, overrides)

    def calibrated(self, method="minmax"):
        plan = self.dispatched()
        statistics = collect_statistics(self.model, observed_tensors(plan), self.data.calibration)
        return calibrate(plan, statistics, CalibrationSettings(method), self.data.select)

    def exported(self, plan, **settings):
        folder = Path(tempfile.mkdtemp(dir=_WORKSPACE.name))
        export(plan, target_of(self.target), folder, ExportSettings(**settings))
        return folder / "model.onnx"

    def verified(self, plan, path):
        return verify(plan, target_of(self.target), self.source, path, self.data.verify, EvalSettings())


def run(model, feed, optimize=True):
    options = ort.SessionOptions()
    options.log_severity_level = 3
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return ort.InferenceSession(source, options).run(None, feed)


def optimized_op_types(path):
    """The ops of the graph that ONNX Runtime makes of a file."""
    options = session_options()
    options.optimized_model_filepath = str(Path(tempfile.mkdtemp(dir=_WORKSPACE.name), "optimized.onnx"))
    open_session(path, options)
    return [node.op_type for node in all_nodes(onnx.load(options.optimized_model_filepath))]


def sqnr_db(reference, result):
    reference, result = np.asarray(reference, np.float64), np.asarray(result, np.float64)
    return 10 * np.log10(np.sum(reference**2) / (np.sum((reference - result) ** 2) + 1e-30))


def warnings_on_accuracy(result):
    """Whether a tiny model gets smaller or faster, or a few steps of training help it, is chance."""
    beside = "The quantized file is", "The quantized model is", "The latency cannot", "Training did not"
    return [warning for warning in result.warnings if not warning.startswith(beside)]


def value_named(plan, name):
    graph = plan.model.ir.graph
    values = [*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs)]
    return next(value for value in values if value.name == name)


def transformer():
    """An embedding, one attention block and a tied output layer."""
    text = """g (int64[N,6] ids) => (float[N,6,40] y) {
        e = Gather(table, ids)  n = LayerNormalization(e, gain, shift)
        q = MatMul(n, wq)  k = MatMul(n, wk)  v = MatMul(n, wv)  kt = Transpose<perm=[0,2,1]>(k)
        s = MatMul(q, kt)  scaled = Mul(s, eighth)  p = Softmax(scaled)  mixed = MatMul(p, v)
        o = MatMul(mixed, wo)  biased = Add(o, bo)  r = Add(biased, n)
        up = MatMul(r, wu)  act = Relu(up)  down = MatMul(act, wd)  h = Add(down, r)
        t = Transpose(table)  y = MatMul(h, t)
    }"""
    kernels = {f"w{name}": weight(64, 64, seed=seed) for seed, name in enumerate("qkvoud")}
    vectors = dict(gain=1 + normal(64, seed=7, std=0.1), shift=normal(64, seed=8, std=0.1), bo=normal(64, std=0.1))
    return model_from(text, table=normal(40, 64), eighth=np.float32(1 / 8), **kernels, **vectors)


def token_ids(count=64):
    return {"ids": np.random.default_rng(0).integers(40, size=(count, 6))}


def layer_stack(outliers=(), depth=6, width=64):
    """Residual products. The input of those in `outliers` has one huge channel, which they ignore."""
    lines, constants = [], {}
    for index in range(depth):
        lines.append(f"p{index} = Add(h{index}, o{index})  m{index} = MatMul(p{index}, w{index})")
        lines.append(f"t{index} = Tanh(m{index})  h{index + 1} = Add(h{index}, t{index})")
        constants[f"w{index}"], constants[f"o{index}"] = weight(width, width, seed=index), normal(width, std=0.01)
        if index in outliers:
            constants[f"w{index}"][0], constants[f"o{index}"][0] = 0, 3000
    return model_from(f"g (float[N,{width}] h0) => (float[N,{width}] h{depth}) {{ {' '.join(lines)} }}", **constants)
