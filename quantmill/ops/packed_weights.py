"""Weights in the layout that oneDNN's kernels read. Torch would lay each one out afresh for every batch."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

_NEEDED = "_reorder_convolution_weight", "_convolution_pointwise", "_reorder_linear_weight", "_linear_pointwise"
HAS_ONEDNN = torch.backends.mkldnn.is_available() and all(hasattr(torch.ops.mkldnn, name) for name in _NEEDED)
_LEAST_ELEMENTS = 1 << 14
_MOST_ELEMENTS_IN_ALL = 1 << 26  # Each is a second copy.


class _Entry(NamedTuple):
    state: Hashable
    packed: Tensor | None


_entries = WeakTensorKeyDictionary()  # An entry lasts as long as its weight.


def packed(weight: Tensor, use: Hashable, pack: Callable[[], Tensor]) -> Tensor | None:
    """Return `pack()` for a float32 weight that has been put to this use before, and has not changed since."""
    is_plain = HAS_ONEDNN and weight.is_cpu and weight.dtype == torch.float32 and not weight.is_inference()
    if not is_plain or torch.is_grad_enabled() or weight.numel() < _LEAST_ELEMENTS:
        return None
    owner = weight if weight._base is None else weight._base  # A Transpose makes a new view for every batch.
    state = use, weight._version, weight.shape, weight.stride(), weight.storage_offset()
    entry = _entries.get(owner)
    if entry is None or entry.state != state:
        _entries[owner] = _Entry(state, None)
    elif entry.packed is None and _elements_held() + weight.numel() <= _MOST_ELEMENTS_IN_ALL:
        _entries[owner] = _Entry(state, pack())
    return _entries[owner].packed


def _elements_held() -> int:
    return sum(entry.packed.numel() for entry in list(_entries.values()) if entry.packed is not None)
