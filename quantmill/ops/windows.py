"""Geometry that several families share: sliding windows, padding and broadcasting."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor
from torch.nn import functional as F

Ints = Sequence[int]
AutoPad = Literal["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID", ""]


@dataclass(frozen=True)
class Window:
    """Each field has one entry for each spatial axis."""

    kernel: Ints
    strides: Ints
    dilations: Ints
    before: Ints
    after: Ints

    @classmethod
    def over(
        cls, sizes: Ints, kernel: Ints, strides: Ints | None, dilations: Ints | None, pads: Ints | None, auto_pad: str
    ) -> "Window":
        rank = len(kernel)
        strides, dilations = strides or [1] * rank, dilations or [1] * rank
        if auto_pad.startswith("SAME"):
            totals = [
                max(0, (size - 1) // stride * stride + (width - 1) * dilation + 1 - size)
                for size, width, stride, dilation in zip(sizes, kernel, strides, dilations, strict=True)
            ]
            pads = split_padding(totals, auto_pad)
        elif auto_pad == "VALID" or not pads:
            pads = [0] * 2 * rank
        return cls(list(kernel), list(strides), list(dilations), list(pads[:rank]), list(pads[rank:]))

    @property
    def spans(self) -> list[int]:
        return [(width - 1) * dilation + 1 for width, dilation in zip(self.kernel, self.dilations, strict=True)]


def split_padding(totals: Ints, auto_pad: str) -> list[int]:
    """Return ONNX's `pads`. An odd element goes to the end for SAME_UPPER, and otherwise to the start."""
    halves = [int(total / 2) for total in totals]
    rests = [total - half for total, half in zip(totals, halves, strict=True)]
    return halves + rests if auto_pad == "SAME_UPPER" else rests + halves


def pad_last_axes(x: Tensor, before: Ints, after: Ints, value: float = 0) -> Tensor:
    """Negative amounts crop."""
    amounts = [amount for pair in zip(before[::-1], after[::-1], strict=True) for amount in pair]
    # Torch alone would crop first, and refuse a crop that reaches into the other side's padding.
    for step in ([max(amount, 0) for amount in amounts], [min(amount, 0) for amount in amounts]):
        x = F.pad(x, step, value=value) if any(step) else x
    return x


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """Shape a vector to broadcast along one axis."""
    shape = [1] * rank
    shape[axis] = vector.numel()
    return vector.reshape(shape)


def per_channel(vector: Tensor, like: Tensor) -> Tensor:
    return along(vector, min(1, like.ndim - 1), like.ndim)
