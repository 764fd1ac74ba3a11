import pytest
import torch

from quantmill.ops.products import product


@pytest.mark.parametrize("layout", [lambda b: b, lambda b: b.T.contiguous().T, lambda b: b.repeat(1, 2)[:, ::2]])
@pytest.mark.parametrize("shape", [(300, 256), (3, 100, 256)])
def test_a_large_product_and_its_gradients_equal_torchs_own(shape, layout):
    torch.manual_seed(0)
    a, b = torch.randn(shape, requires_grad=True), layout(torch.randn(256, 300)).requires_grad_()
    weights = torch.randn(*shape[:-1], 300)
    ours, theirs = ([y, *torch.autograd.grad((y * weights).sum(), [a, b])] for y in (product(a, b), a @ b))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-3)
