"""The flat delegates against one `LSQDelegator` a config."""

import pytest
import torch

from quantmill import TorchExecutor
from quantmill.numerics import PairLimit, Policy, extremes, fake_quantize, scale_from_range
from quantmill.settings import TrainSettings
from quantmill.stages.training.flat.rows import RowLayout, row_policy
from quantmill.stages.training.methods import delegates_for, separate_delegates
from tests.support.training import cnn, encoder, start_of, trained


@pytest.mark.parametrize(
    ("shape", "policy"),
    [
        ((6, 3, 7, 7), Policy(bits=4, axis=0)),
        ((6, 3, 7, 7), Policy(axis=0, pairs=PairLimit(128, (2, 3, 1)))),
        ((6, 5, 3), Policy(pairs=PairLimit(128, (2, 1)))),
        ((4, 6, 2, 2), Policy(bits=3, axis=1, signed=False, symmetric=False)),
        ((70, 9), Policy(axis=1, pairs=PairLimit(128, (0,)))),
        ((70, 9), Policy(bits=4, axis=0, block_size=16)),
        ((5, 100), Policy(bits=4, axis=1, block_size=48)),
        ((2, 33, 5), Policy(bits=4)),
        ((7,), Policy(bits=4)),
        ((7,), Policy(bits=4, axis=0)),
    ],
)
def test_rows_quantize_as_the_weight_does(shape, policy):
    weight, layout = (
        torch.randn(shape, generator=torch.Generator().manual_seed(0)),
        RowLayout(torch.Size(shape), policy),
    )
    encoding = scale_from_range(*extremes(0.7 * weight, policy), policy)
    index = layout.scale_indices(encoding[0].shape)
    rows = fake_quantize(layout.to_rows(weight), *(part.flatten()[index] for part in encoding), row_policy(policy)[0])
    assert torch.equal(layout.from_rows(rows), fake_quantize(weight, *encoding, policy))


@pytest.mark.parametrize("case", [cnn, encoder])
def test_outputs_and_gradients_equal_those_of_separate_delegates(case):
    def backward(make):
        plan = start_of(case()).copy()
        executor, delegates = TorchExecutor(plan), make(plan)
        for delegate in delegates.values():
            delegate.advance(0.0)
        with executor.delegating(delegates):
            y = executor.run(case().feed)["y"]
        y.square().sum().backward()
        tensors = [tensor for delegate in dict.fromkeys(delegates.values()) for tensor in delegate.parameters()]
        return y.detach(), [tensor.grad for tensor in tensors]

    flat_y, flat = backward(lambda plan: delegates_for(plan, plan.groups(), plan.ports(), TrainSettings("lsq")))
    y, separate = backward(lambda plan: separate_delegates(plan, "lsq"))
    torch.testing.assert_close(flat_y, y)
    assert len(flat) <= 6 < len(separate)
    energies = (sum(gradient.square().sum() for gradient in side if gradient.ndim > 1) for side in (flat, separate))
    torch.testing.assert_close(*energies, rtol=1e-4, atol=0)


def test_pact_keeps_a_range_that_starts_at_zero_there_and_its_penalty_lowers_the_clips():
    free, penalized = (trained(cnn(), "pact", clip_penalty=penalty).operations["C2"].inputs[0] for penalty in (0, 3))
    assert free.offset == penalized.offset == 0 and penalized.scale < free.scale
