"""The product of a tensor and a matrix, by the fastest kernel at hand."""

from typing import Any

import torch
from torch import Tensor

from quantmill.ops.packed_weights import HAS_ONEDNN, packed

# Torch's own choice, MKL, leaves out AVX-512 on AMD processors and runs at half the speed of oneDNN there.
_LINEAR = torch.ops.mkldnn._linear_pointwise if HAS_ONEDNN else None
_LEAST_PRODUCTS = 1 << 24  # Below this, setting the kernel up costs more than it saves.


def product(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b`."""
    is_plain = a.is_cpu and a.dtype == b.dtype == torch.float32 and a.ndim >= b.ndim == 2 and a.shape[-1] == len(b)
    if _LINEAR is None or not is_plain or a.numel() * b.shape[1] < _LEAST_PRODUCTS:
        return a @ b
    rows = a.numel() // len(b)
    ready = packed(b, "product", lambda: torch.ops.mkldnn._reorder_linear_weight(b.detach().T.contiguous(), rows))
    return _Product.apply(a, b) if ready is None else _LINEAR(a.contiguous(), ready, None, "none", [], "")


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, a: Tensor, b: Tensor) -> Tensor:
        assert _LINEAR is not None
        wants_a, wants_b = context.needs_input_grad
        context.save_for_backward(a if wants_b else None, b if wants_a else None)
        dense = b if b.T.is_contiguous() else b.contiguous()
        return _LINEAR(a.contiguous(), dense.T, None, "none", [], "")

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (gradient,), (a, b) = gradients, context.saved_tensors
        to_a = None if b is None else product(gradient, b.T)
        return to_a, None if a is None else product(a.flatten(0, -2).T, gradient.flatten(0, -2))
