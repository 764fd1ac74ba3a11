import pytest
import torch

from quantmill import PACTFakeQuantize, TensorQuantizationConfig
from quantmill.numerics import Policy

X = [-9.0, -0.8, 0.3, 1.1, 5.0, 9.0]


def calibrated(offset=0.0, **policy):
    config = TensorQuantizationConfig("a", Policy(bits=3, **policy))
    config.activate(torch.tensor(0.5), torch.tensor(offset))
    return config


def through(delegate, values=X):
    tensor = torch.tensor(values, requires_grad=True)
    result = delegate(tensor, delegate.config)
    (result * torch.arange(1.0, len(values) + 1)).sum().backward()
    return result.tolist(), tensor.grad.tolist()


def test_a_non_negative_tensor_is_clipped_from_zero_to_alpha_with_the_observer_off():
    delegate = PACTFakeQuantize(calibrated(signed=False, symmetric=False))
    assert not delegate.observing and delegate.alpha == 3.5 and delegate.trainable_tensors() == [delegate.alpha]
    assert through(delegate) == ([0, 0, 0.5, 1, 3.5, 3.5], [0, 0, 3, 4, 0, 0])
    assert delegate.alpha.grad == 5 + 6


def test_a_symmetric_tensor_is_clipped_to_plus_and_minus_alpha():
    delegate = PACTFakeQuantize(calibrated())
    assert through(delegate) == ([-1.5, -1, 0.5, 1, 1.5, 1.5], [0, 2, 3, 4, 0, 0])
    assert delegate.alpha.grad == -1 + 5 + 6 and delegate.n_alpha is None


def test_an_asymmetric_tensor_has_a_second_bound():
    delegate = PACTFakeQuantize(calibrated(2.0, signed=False, symmetric=False))
    assert through(delegate) == ([-1, -1, 0.5, 1, 2.5, 2.5], [0, 2, 3, 4, 0, 0])
    assert (delegate.n_alpha.grad, delegate.alpha.grad) == (1, 5 + 6)


def test_scale_and_offset_follow_the_bounds_and_withdraw_restores_them():
    config = calibrated(2.0, signed=False, symmetric=False)
    delegate = PACTFakeQuantize(config)
    delegate.n_alpha.data, delegate.alpha.data = torch.tensor(-3.0), torch.tensor(4.0)
    delegate.finalize()
    assert config.encoding() == (1, 3) and not config.scale.requires_grad
    delegate.withdraw()
    assert config.encoding() == (0.5, 2)


def test_alpha_can_start_from_a_given_value():
    config = calibrated(signed=False)
    assert PACTFakeQuantize(config, alpha=6.0).alpha == 6
    assert config.scale.item() == pytest.approx(6 / 7)


def test_the_penalty_pulls_both_bounds_in():
    delegate = PACTFakeQuantize(calibrated(2.0, signed=False, symmetric=False), decay=0.1)
    delegate.penalty().backward()
    assert delegate.alpha.grad.item() == pytest.approx(0.1 * 2 * 2.5 / 3.5**2)
    assert delegate.n_alpha.grad.item() == pytest.approx(0.1 * 2 * -1 / 3.5**2)


def test_observing_and_fake_quantizing_switch_separately():
    delegate = PACTFakeQuantize(calibrated(signed=False))
    delegate.fake_quantizing = False
    assert through(delegate)[0] == pytest.approx(X) and delegate.alpha == 3.5
    delegate.observing = True
    assert through(delegate)[0] == pytest.approx(X)
    through(delegate, [1.0])
    assert delegate.alpha == 9


def test_signedness_stays_as_calibration_found_it():
    unsigned, signed = (PACTFakeQuantize(calibrated(offset, signed=False, symmetric=False)) for offset in (0.0, 2.0))
    unsigned.observing = True
    assert min(through(unsigned)[0]) == 0 and not unsigned.is_signed
    through(signed, [1.0, 2.0])
    assert min(through(signed)[0]) == -1


def test_a_clip_driven_below_zero_ends_positive():
    delegate = PACTFakeQuantize(calibrated(signed=False))
    delegate.alpha.data = torch.tensor(-1.0)
    delegate.settle()
    assert delegate.alpha > 0 and delegate.config.scale > 0


def test_an_uncalibrated_config_is_refused():
    with pytest.raises(ValueError, match="calibrated"):
        PACTFakeQuantize(TensorQuantizationConfig("a", Policy()))
