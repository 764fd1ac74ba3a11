"""Two-dimensional convolution, by the fastest kernel at hand."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from quantmill.ops.packed_weights import packed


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
