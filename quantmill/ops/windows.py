"""The geometry that convolutions and pools share."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional as F

Ints = Sequence[int]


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
    return F.pad(x, amounts, value=value) if any(amounts) else x


def per_channel(vector: Tensor, like: Tensor) -> Tensor:
    return vector.reshape(-1, *[1] * (like.ndim - 2))
