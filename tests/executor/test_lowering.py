import pytest
import torch

from quantmill.executor.lowering import lower
from quantmill.executor.replay import Replay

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
