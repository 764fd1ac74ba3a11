"""Conv and MatMul through oneDNN, with prepacked weights. The only file that uses torch's private oneDNN ops.

Where torch lacks them, `HAS_ONEDNN` is false and its public functions run.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.weak import WeakTensorKeyDictionary

_NEEDED = "_reorder_convolution_weight", "_convolution_pointwise", "_reorder_linear_weight", "_linear_pointwise"
HAS_ONEDNN = torch.backends.mkldnn.is_available() and all(hasattr(torch.ops.mkldnn, name) for name in _NEEDED)
_MIN_ELEMENTS = 1 << 14
_MAX_TOTAL_ELEMENTS = 1 << 26  # Each is a second copy.
# Torch's own choice, MKL, leaves out AVX-512 on AMD processors and runs at half the speed of oneDNN there.
_LINEAR = torch.ops.mkldnn._linear_pointwise if HAS_ONEDNN else None
_MIN_PRODUCTS = 1 << 24  # Below this, setting the kernel up costs more than it saves.


class _Entry(NamedTuple):
    state: Hashable
    packed: Tensor | None


_entries = WeakTensorKeyDictionary()  # An entry lasts as long as its weight.


def packed(weight: Tensor, use: Hashable, pack: Callable[[], Tensor]) -> Tensor | None:
    """Return a cached `pack()` for a float32 weight that was used this way before, and has not changed since."""
    is_plain = HAS_ONEDNN and weight.is_cpu and weight.dtype == torch.float32 and not weight.is_inference()
    if not is_plain or torch.is_grad_enabled() or weight.numel() < _MIN_ELEMENTS:
        return None
    owner = weight if weight._base is None else weight._base  # A Transpose makes a new view for every batch.
    state = use, weight._version, weight.shape, weight.stride(), weight.storage_offset()
    entry = _entries.get(owner)
    if entry is None or entry.state != state:
        _entries[owner] = _Entry(state, None)
    elif entry.packed is None and _elements_held() + weight.numel() <= _MAX_TOTAL_ELEMENTS:
        _entries[owner] = _Entry(state, pack())
    return _entries[owner].packed


def _elements_held() -> int:
    return sum(entry.packed.numel() for entry in list(_entries.values()) if entry.packed is not None)


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    strides: Sequence[int],
    padding: Sequence[int],
    dilations: Sequence[int],
    groups: int,
) -> Tensor:
    window, onednn = (tuple(padding), tuple(strides), tuple(dilations), groups), torch.ops.mkldnn
    ready = packed(weight, window, lambda: onednn._reorder_convolution_weight(weight.detach(), *window, x.shape))
    if ready is None or x.dtype != weight.dtype or not x.numel():
        return F.conv2d(x, weight, bias, strides, padding, dilations, groups)
    return onednn._convolution_pointwise(x, ready, bias, *window, "none", [], "")


def product(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b`."""
    is_plain = a.is_cpu and a.dtype == b.dtype == torch.float32 and a.ndim >= b.ndim == 2 and a.shape[-1] == len(b)
    if _LINEAR is None or not is_plain or a.numel() * b.shape[1] < _MIN_PRODUCTS:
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
