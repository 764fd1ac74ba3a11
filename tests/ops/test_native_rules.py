"""What holds for every native op: gradients flow, inputs stay whole, and nothing is read back from the device."""

from functools import cache

import numpy as np
import onnx_ir as ir
import pytest
import torch

from quantmill import ops
from quantmill.ops.registry import NotNative
from tests.ops.onnx_cases import one_node_cases
from tests.ops.running import CPU, assert_same, from_text, one_node, output_names, run_in_torch, runner_for
from tests.ops.variants import VARIANTS

META = torch.device("meta")
NO_GRADIENT = {"Hardmax"}
SIZED_BY_VALUES = {"Compress", "NonZero"}


@cache
def native_cases():
    """Return each of ONNX's one-node cases whose op is native and takes only tensors, with its node."""
    found = []
    for case in one_node_cases():
        model = ir.from_proto(case.model)
        if ops.is_native(model.graph[0], model.opset_imports) and all(map(is_tensor, case.feed.values())):
            found.append((case, model.graph[0]))
    return found


def is_tensor(array):
    return isinstance(ops.to_torch(array), torch.Tensor)


def names_with(node, *roles):
    return {value.name for value, role in zip(node.inputs, ops.roles_of(node), strict=True) if value and role in roles}


def numeric_names(node):
    return names_with(node, ops.Role.DATA, ops.Role.WEIGHT, ops.Role.BIAS)


@pytest.fixture
def run_natively(monkeypatch):
    """Return a function that gives a model's outputs, or None if it needed the runtime."""

    def refuse(*arguments):
        raise NotNative

    def run(model, feed, device=CPU):
        try:
            return runner_for(model, device).run(feed, output_names(model))
        except NotNative:
            return None

    monkeypatch.setattr(ops.ort_fallback.OrtFallback, "__call__", refuse)
    return run


@pytest.mark.slow
def test_float_results_have_gradients_and_inputs_stay_whole(run_natively):
    differentiated = set()
    for case, node in native_cases():
        feed = {name: ops.to_torch(array.copy()) for name, array in case.feed.items()}
        leaves = [feed[name].requires_grad_() for name in numeric_names(node) if feed[name].is_floating_point()]
        y = (run_natively(case.model, feed) or [None])[0]
        assert_same(ops.to_numpy(list(feed.values())), list(case.feed.values()), 0, 0)
        is_float = isinstance(y, torch.Tensor) and y.is_floating_point()
        if is_float and leaves and all(leaf.numel() for leaf in leaves) and node.op_type not in NO_GRADIENT:
            assert y.requires_grad, case.name
            y.sum().backward()
            differentiated.add(node.op_type)
    assert len(differentiated) > 110


@pytest.mark.slow
def test_ops_run_where_values_cannot_be_read(run_natively):
    checked = set()
    for case, node in native_cases():
        on_host = names_with(node, ops.Role.SHAPE)
        if node.op_type in {"Loop", *SIZED_BY_VALUES}:
            continue
        feed = {name: ops.to_torch(x).to("cpu" if name in on_host else META) for name, x in case.feed.items()}
        outputs = run_natively(case.model, feed, META)
        if outputs is None or not isinstance(outputs[0], torch.Tensor):
            continue
        assert outputs[0].shape == case.expected[0].shape, case.name
        assert outputs[0].is_meta or not numeric_names(node), case.name
        checked.add(node.op_type)
    assert len(checked) > 140


@pytest.mark.parametrize("name", [name for name in VARIANTS if "ties" not in name])
def test_gradients_equal_finite_differences(name):
    for seed in range(6):
        model, feed = VARIANTS[name](seed)
        numeric = numeric_names(ir.from_proto(model).graph[0])
        assert_gradients(model, feed, [key for key in feed if key in numeric and feed[key].dtype.kind == "f"])


@pytest.mark.parametrize(
    "graph",
    [
        "g (float[3,4] x, float[4,4] w) => (float[3,4] y) { h = Gemm<transB=1, alpha=0.5>(x, w, x) y = Gelu(h) }",
        'g (float[3,4] x, float[4,4] w) => (float[3,4] y) { h = Einsum<equation="ij,jk">(x, w) y = Softmax(h) }',
        """g (float[3,4] x, float[4,4] w) => (float[3,4] y, float[3,3,4] all) <int64 n = {3}> {
            y, all = Loop(n, "", x)
            <body = b (int64 i, bool go, float[3,4] h) => (bool on, float[3,4] new, float[3,4] row) {
                on = Identity(go) product = MatMul(h, w) new = Tanh(product) row = Neg(new) }> }""",
        """g (float[3,4] x, float[4,4] w) => (float[3,4] y) {
            y = Scan(x) <num_scan_inputs = 1, body = b (float[4] row) => (float[4] out) { out = MatMul(row, w) }> }""",
        """g (float[3,4] x, float[4,4] w) => (float[3,4] y) <bool yes = {1}> {
            y = If(yes) <then_branch = t () => (float[3,4] a) { a = MatMul(x, w) },
                         else_branch = e () => (float[3,4] b) { b = Neg(x) }> }""",
    ],
    ids=["Gemm", "Einsum", "Loop", "Scan", "If"],
)
def test_gradients_of_small_graphs(graph):
    rng = np.random.default_rng(0)
    assert_gradients(from_text(graph), {"x": rng.normal(size=(3, 4)), "w": rng.normal(size=(4, 4))}, ["x", "w"])


def assert_gradients(model, feed, names):
    runner, tensors = runner_for(model), {name: ops.to_torch(array) for name, array in feed.items()}

    def function(*leaves):
        outputs = runner.run(tensors | dict(zip(names, leaves, strict=True)), output_names(model))
        return tuple(output for output in outputs if output.is_floating_point())

    if names:
        with torch.random.fork_rng():
            torch.manual_seed(0)
            leaves = [tensors[name].double().requires_grad_() for name in names]
            assert torch.autograd.gradcheck(function, leaves, fast_mode=True)


def test_a_query_that_sees_no_key_gives_zeros_and_finite_gradients():
    x, mask = torch.ones(1, 1, 2, 4, requires_grad=True), torch.tensor([[True, False], [False, False]])
    for attributes in ({}, {"softcap": 2.0}):
        model, _ = one_node("Attention", [*[ops.to_numpy(x)] * 3, mask.numpy()], opset=23, **attributes)
        (y,) = runner_for(model).run({"x0": x, "x1": x, "x2": x, "x3": mask}, ["y0"])
        assert y[0, 0].tolist() == [[1] * 4, [0] * 4]
        assert torch.autograd.grad(y.sum(), x)[0].isfinite().all()


ZEROS = np.zeros((100, 100), np.float32)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "mean", "deviation"),
    [
        ("RandomNormal", [], {"shape": [100, 100], "mean": 2.0, "scale": 0.5}, 2, 0.5),
        ("RandomNormalLike", [ZEROS], {"seed": 4.0}, 0, 1),
        ("RandomUniform", [], {"shape": [100, 100], "low": 1.0, "high": 3.0}, 2, 2 / 12**0.5),
        ("RandomUniformLike", [ZEROS], {}, 0.5, 1 / 12**0.5),
        ("Bernoulli", [ZEROS + 0.2], {}, 0.2, 0.4),
        ("Multinomial", [np.log(np.float32([[8, 2]]))], {"sample_size": 10_000}, 0.2, 0.4),
        ("Dropout", [ZEROS + 1, np.float32(0.2), True], {}, 1, 0.5),
    ],
)
def test_random_ops_have_their_distribution_and_follow_the_torch_seed(op_type, inputs, attributes, mean, deviation):
    model, feed = one_node(op_type, inputs, **attributes)

    def draw(seed):
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            return run_in_torch(model, feed)[0]

    assert (draw(0).mean(), draw(0).std()) == pytest.approx((mean, deviation), abs=0.03)
    assert np.array_equal(draw(0), draw(0))
    assert not np.array_equal(draw(0), draw(1))
