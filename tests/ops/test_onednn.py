from functools import partial

import pytest
import torch
from torch.nn import functional as F

from quantmill.ops.onednn import HAS_ONEDNN, conv2d, packed, product

assert_close = partial(torch.testing.assert_close, rtol=0, atol=1e-3)


@pytest.fixture(autouse=True)
def _no_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.mark.skipif(not HAS_ONEDNN, reason="this build of torch has no oneDNN")
def test_a_weight_is_packed_once_it_comes_again_and_not_kept_after_a_change():
    weight = torch.randn(128, 128)
    first, second, third = (packed(weight.T, "use", weight.clone) for _ in range(3))
    assert first is None and second is third is not None
    assert packed(weight.neg_().T, "use", weight.clone) is None


@pytest.mark.parametrize("window", [([1, 1], [0, 0], [1, 1], 1), ([2, 1], [1, 2], [1, 2], 2)])
def test_a_convolution_follows_changes_of_the_input_and_of_the_weight(window):
    weight = torch.randn(64, 32, 3, 3)
    for size, bias in [(8, None), (8, None), (11, torch.randn(64))] * 2:
        x = torch.randn(size - 6, 32 * window[-1], size, 9).contiguous(memory_format=torch.channels_last)
        assert_close(conv2d(x, weight, bias, *window), F.conv2d(x, weight, bias, *window))
        if bias is not None:
            weight.neg_()


@pytest.mark.parametrize("view", [lambda b: b, lambda b: b.T, lambda b: b[:, ::2]])
def test_a_product_follows_changes_of_the_input_and_of_the_weight(view):
    weight = torch.randn(256, 512)
    for _ in range(2):
        for shape in [(300,), (300,), (7, 90)]:
            a = torch.randn(*shape, len(view(weight)))
            assert_close(product(a, view(weight)), a @ view(weight))
        weight.neg_()


@pytest.mark.parametrize("layout", [lambda b: b, lambda b: b.T.contiguous().T, lambda b: b.repeat(1, 2)[:, ::2]])
@pytest.mark.parametrize("shape", [(300, 256), (3, 100, 256)])
@torch.enable_grad()
def test_a_large_product_and_its_gradients_equal_torchs_own(shape, layout):
    torch.manual_seed(0)
    a, b = torch.randn(shape, requires_grad=True), layout(torch.randn(256, 300)).requires_grad_()
    weights = torch.randn(*shape[:-1], 300)
    ours, theirs = ([y, *torch.autograd.grad((y * weights).sum(), [a, b])] for y in (product(a, b), a @ b))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-3)
