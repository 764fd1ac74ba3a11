"""Comparisons, Boolean and bitwise ops."""

from typing import Literal

import torch
from torch import Tensor

from quantmill.ops.arithmetic import register_folded, register_unary
from quantmill.ops.registry import op
from quantmill.ops.roles import Role

register_unary({"BitwiseNot": torch.bitwise_not, "IsNaN": torch.isnan, "Not": torch.logical_not})
register_folded(
    {
        "And": torch.logical_and,
        "BitwiseAnd": torch.bitwise_and,
        "BitwiseOr": torch.bitwise_or,
        "BitwiseXor": torch.bitwise_xor,
        "Equal": torch.eq,
        "Greater": torch.gt,
        "GreaterOrEqual": torch.ge,
        "Less": torch.lt,
        "LessOrEqual": torch.le,
        "Or": torch.logical_or,
        "Xor": torch.logical_xor,
    }
)


@op("BitShift")
def bit_shift(x: Tensor, count: Tensor, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    return x << count if direction == "LEFT" else x >> count


@op("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return (x.isneginf() & bool(detect_negative)) | (x.isposinf() & bool(detect_positive))


@op("Where", Role.MASK)
def where(condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    return torch.where(condition, if_true, if_false)
