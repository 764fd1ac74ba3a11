import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from quantmill import ops
from tests.ops.random_graphs import random_model
from tests.ops.running import assert_same, from_text, output_names, run_in_runtime, run_in_torch, runner_for

RESIDUAL = from_text(
    """g (float[N] x) => (float[N] y) <float[1] w = {3}> {
        a = Exp(x)
        b = Neg(a)
        c = Mul(b, w)
        unused = Sin(c)
        d = Add(c, a)
        y = Abs(d)
    }"""
)
COUNTDOWN = from_text(
    """g (float[2] x, int64 most) => (float[2] y, float[T,2] trace) <float one = {1}, bool yes = {1}> {
        half = Div(x, x)
        y, trace = Loop(most, yes, x)
        <body = b (int64 i, bool go, float[2] left) => (bool on, float[2] new, float[2] row) {
            new = If(go) <then_branch = t () => (float[2] less) { less = Sub(left, half) },
                          else_branch = e () => (float[2] same) { same = Identity(left) }>
            largest = ReduceMax<keepdims = 0>(new)
            on = Greater(largest, one)
            row = Neg(new)
        }>
    }"""
)


def recorder():
    seen = []

    def interceptor(node, inputs, compute):
        seen.append(node.op_type)
        return compute(inputs)

    return seen, interceptor


def test_each_activation_is_freed_after_its_last_use():
    made, alive = {}, {}

    def interceptor(node, inputs, compute):
        name = node.outputs[0].name
        alive[name] = {earlier for earlier, reference in made.items() if reference() is not None}
        outputs = compute(inputs)
        made[name] = weakref.ref(outputs[0])
        return outputs

    runner_for(RESIDUAL).run({"x": torch.zeros(2)}, ["y"], interceptor)
    assert alive == {"a": set(), "b": {"a"}, "c": {"a", "b"}, "d": {"a", "c"}, "y": {"d"}}


def test_a_block_runs_only_its_own_nodes():
    seen, interceptor = recorder()
    feed = {"b": torch.tensor([2.0]), "a": torch.tensor([10.0])}
    d, c = runner_for(RESIDUAL).run(feed, ["d", "c"], interceptor)
    assert (d.item(), c.item(), seen, list(feed)) == (16, 6, ["Mul", "Add"], ["b", "a"])


def test_inputs_and_weights_can_be_wanted():
    x, w = runner_for(RESIDUAL).run({"x": torch.tensor([5.0])}, ["x", "w"])
    assert (x.item(), w.item()) == (5, 3)


def test_a_fed_value_stands_though_its_node_runs():
    model = from_text("g (float[2] x) => (float[1] y) { a, b = Split<num_outputs = 2>(x) y = Add(a, b) }")
    assert runner_for(model).run({"x": torch.tensor([1.0, 2.0]), "a": torch.tensor([40.0])}, ["y"])[0].item() == 42


def test_missing_and_unknown_values_are_named():
    with pytest.raises(KeyError, match="needs 'x'"):
        runner_for(RESIDUAL).run({"b": torch.zeros(1)}, ["d"])
    with pytest.raises(KeyError, match="no value named 'typo'"):
        runner_for(RESIDUAL).run({}, ["typo"])


def test_an_error_names_its_node():
    with pytest.raises(RuntimeError, match="Raised by the Add node"):
        runner_for(RESIDUAL).run({"a": torch.zeros(2), "c": torch.zeros(3)}, ["d"])


def test_runs_nest():
    runner, inner = runner_for(RESIDUAL), []

    def interceptor(node, inputs, compute):
        inner.append(runner.run({"x": torch.ones(1)}, ["y"])[0].item())
        return compute(inputs)

    assert runner.run({"x": torch.zeros(1)}, ["y"], interceptor)[0].item() == 2
    assert inner == pytest.approx([2 * np.e] * 5)


def test_runs_overlap_in_threads():
    model, make_feed = random_model(0)
    runner, feeds = runner_for(model), [make_feed(count) for count in range(1, 9)]
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda feed: runner.run({"input": ops.to_torch(feed["input"])}, output_names(model)), feeds)
    for feed, outputs in zip(feeds, results, strict=True):
        assert_same(ops.to_numpy(outputs), run_in_runtime(model, feed))


@pytest.mark.parametrize("seed", range(10))
def test_data_stays_on_the_device_and_shapes_on_the_host(seed):
    model, make_feed = random_model(seed)
    feed, meta = make_feed(3), torch.device("meta")
    outputs = runner_for(model, meta).run({"input": ops.to_torch(feed["input"]).to(meta)}, output_names(model))
    assert [(y.device, y.shape) for y in outputs] == [(meta, y.shape) for y in run_in_runtime(model, feed)]


def test_host_tensors_move_only_when_they_meet_data():
    model = from_text(
        """g (float[N] x) => (float[N] y) {
            shape = Shape(x)
            zeros = ConstantOfShape(shape)
            like = CastLike(zeros, x)
            y = Add(x, like)
        }"""
    )
    like, y = runner_for(model, torch.device("meta")).run({"x": torch.zeros(3, device="meta")}, ["like", "y"])
    assert like.is_cpu
    assert y.is_meta


@pytest.mark.parametrize("most", [0, 2, 100])
def test_nested_subgraphs_read_outer_values_and_stop_on_time(most):
    feed = {"x": np.float32([5, 2]), "most": np.array(most)}
    assert_same(run_in_torch(COUNTDOWN, feed), run_in_runtime(COUNTDOWN, feed))


def test_nodes_in_subgraphs_pass_through_around():
    seen, interceptor = recorder()
    runner_for(COUNTDOWN).run({"x": torch.tensor([5.0, 2.0]), "most": torch.tensor(2)}, ["y"], interceptor)
    assert seen == ["Div", "Loop", *["If", "Sub", "ReduceMax", "Greater", "Neg"] * 2]


def test_a_first_run_in_inference_mode_does_not_spoil_training():
    runner = runner_for(
        from_text("g (float[1] x) => (float[1] y) { c = Constant<value = float[1] {3}>() y = Mul(x, c) }")
    )
    x = torch.ones(1, requires_grad=True)
    with torch.inference_mode():
        runner.run({"x": x}, ["y"])
    runner.run({"x": x}, ["y"])[0].backward()
    assert x.grad.item() == 3
