import onnx_ir as ir
import pytest
import torch

from quantmill import ops
from quantmill.executor.lowering import lower
from quantmill.executor.replay import Replay
from quantmill.graph.analysis.equivalence import is_random
from tests.ops.onnx_cases import one_node_cases
from tests.ops.running import output_names, runner_for

TYPES = torch.float32, torch.int64, torch.int32, torch.bool
X, Y = torch.arange(6.0).view(2, 3), -torch.arange(6.0).view(2, 3)


def targets(graph):
    return [str(node.target) for node in graph.graph.nodes if node.op == "call_function"]


def test_shape_arithmetic_is_folded():
    def function(x):
        sizes = (torch.tensor(x.shape).flip(0) * 1).tolist()
        return [x.view(sizes) + torch.arange(sizes[1]).float().add_(1)]

    _, graph = lower(function, [X])
    assert targets(graph) == ["aten.view.default", "aten.add.Tensor"]
    assert torch.equal(graph(Y)[0], function(Y)[0])


def test_the_graph_holds_the_backward_pass_and_updates_the_state():
    weight = torch.ones(3, requires_grad=True)

    def step(x):
        loss = (x @ weight).square().sum()
        weight.detach().sub_(torch.autograd.grad(loss, weight)[0], alpha=0.001)
        return loss.detach()

    expected = [step(x) for x in (X, Y, X, Y)]
    weight.detach().fill_(1)
    replay = Replay(step, [weight])
    assert [replay(x) for x in (X, Y, X, Y)] == expected and len(replay.graphs) == 1


def test_random_draws_are_not_folded():
    _, graph = lower(lambda x: [x + torch.rand(3)], [X])
    assert not torch.equal(graph(X)[0], graph(X)[0])


COUNTER = torch.zeros(())


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x * x.sum().item(), "a number or a shape"),
        (lambda x: x if x.sum() > 0 else -x, "a number or a shape"),
        (lambda x: x[x > 1], "a number or a shape"),
        (lambda x: x.nonzero(), "a number or a shape"),
        (lambda x: x * x.flatten().tolist()[1], "on the host"),
        (lambda x: torch.from_numpy(x.numpy() * 2), "on the host"),
        (lambda x: torch.zeros(2, 3).copy_(x), "into a constant"),
        (lambda x: x + 0 * COUNTER.add_(1), "changes a constant"),
    ],
)
def test_what_a_graph_would_get_wrong_is_called_as_it_is(function, cause):
    replay = Replay(function)
    assert all(torch.equal(replay(x), function(x)) for x in (X, X, Y, X)) and cause in replay.obstacle


def test_each_layout_gets_a_graph_and_rare_ones_none():
    replay = Replay(lambda feed, axis: {"y": feed["x"].sum(axis), "none": None})
    for x, axis in [(X, 0), (X.T, 0), (X, 1)] * 3 + [(X[:1], 0)]:
        result = replay({"x": x}, axis)
        assert torch.equal(result["y"], x.sum(axis)) and result["none"] is None
    assert len(replay.graphs) == 3


def test_no_op_leaves_the_data_that_it_was_lowered_on_in_its_graph():
    lowered = 0
    for case in one_node_cases():
        node, inputs = ir.from_proto(case.model).graph[0], ops.to_torch(list(case.feed.values()))
        if is_random(node) or not inputs or not all(getattr(x, "dtype", None) in TYPES for x in inputs):
            continue
        runner, names = runner_for(case.model), output_names(case.model)

        def function(*tensors, runner=runner, case=case, names=names):
            return runner.run(dict(zip(case.feed, tensors, strict=True)), names)

        others = [x.flatten().flip(0).view(x.shape) * (0.7 if x.is_floating_point() else True) for x in inputs]
        try:
            _, graph = lower(function, others)
        except Exception:  # Such as sizes in an order that does not fit, or an op that nothing runs.
            continue
        if not isinstance(graph, str):
            lowered += 1
            torch.testing.assert_close(list(graph(*inputs)), function(*inputs), equal_nan=True, msg=case.name)
    assert lowered > 500
