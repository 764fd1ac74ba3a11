"""A number format, its granularity and its rounding mode, as plain data."""

import dataclasses
import enum
from dataclasses import dataclass
from typing import Any

import torch

from quantmill.numerics.pairs import PairLimit


class Rounding(enum.Enum):
    HALF_EVEN = "half_even"
    HALF_UP = "half_up"
    HALF_DOWN = "half_down"
    HALF_TOWARD_ZERO = "half_toward_zero"
    HALF_AWAY_FROM_ZERO = "half_away_from_zero"
    UP = "up"

    def apply(self, values: torch.Tensor) -> torch.Tensor:
        if self is Rounding.UP:
            return values.ceil()
        nearest = values.round()
        if self is Rounding.HALF_EVEN:
            return nearest
        # floor(x + 0.5) would be shorter, but the addition itself rounds: 0.49999997 would go to 1.
        is_tie = (values - nearest).abs() == 0.5
        return torch.where(is_tie, values + self._tie_shift(values), nearest)

    def _tie_shift(self, values: torch.Tensor) -> torch.Tensor | float:
        match self:
            case Rounding.HALF_UP:
                return 0.5
            case Rounding.HALF_DOWN:
                return -0.5
            case Rounding.HALF_TOWARD_ZERO:
                return -0.5 * values.sign()
            case _:
                return 0.5 * values.sign()


_E4M3_MAX = 448


class NumberFormat(enum.Enum):
    INTEGER = "integer"
    FLOAT8_E4M3 = "float8_e4m3"


@dataclass(frozen=True)
class Policy:
    """How a tensor is quantized: its number format and granularity. Frozen; change it with `dataclasses.replace`.

    Args:
        bits: The bit width, from 2 to 16, or 32.
        format: Integer, or float8 E4M3.
        signed: Whether quantized values may be negative.
        symmetric: The zero point is fixed at 0. If not `signed`, the range is then non-negative.
        axis: Gives each channel along this axis a scale. By default the tensor has one.
        block_size: Gives each block of this many values along `axis` a scale instead.
        power_of_two: Scales are powers of two.
        dynamic: The scale is computed from each tensor at run time.
        limits: The minimum and maximum quantized value, if narrower than the type's, such as (-127, 127).
        rounding: The rounding mode.
        pairs: A limit on the sum of neighbouring weights, which keeps x86 kernels without VNNI from saturating.

    Raises:
        ValueError: The combination is impossible.
    """

    bits: int = 8
    format: NumberFormat = NumberFormat.INTEGER
    signed: bool = True
    symmetric: bool = True
    axis: int | None = None
    block_size: int | None = None
    power_of_two: bool = False
    dynamic: bool = False
    limits: tuple[int, int] | None = None
    rounding: Rounding = Rounding.HALF_EVEN
    pairs: PairLimit | None = None

    def __post_init__(self) -> None:
        is_float = self.format is not NumberFormat.INTEGER
        plain_float = self.bits == 8 and self.signed and self.symmetric and self.limits is None
        faults = {
            "bits must be from 2 to 16, or 32": not (2 <= self.bits <= 16 or self.bits == 32),
            "a floating format is 8 bits, signed and symmetric, with its own limits": is_float and not plain_float,
            "a floating format rounds half to even": is_float and self.rounding is not Rounding.HALF_EVEN,
            "the axis must not be negative": self.axis is not None and self.axis < 0,
            "blocks need an axis": self.block_size is not None and self.axis is None,
            "a block holds at least 2 values": self.block_size is not None and self.block_size < 2,
            "a dynamic scale covers a whole tensor": self.dynamic and self.axis is not None,
            "the limits must hold 0, and lie within the type": not self._limits_fit(),
            "a pair limit needs symmetric integers": self.pairs is not None and (is_float or not self.symmetric),
        }
        for fault, present in faults.items():
            if present:
                raise ValueError(f"Impossible policy: {fault}.")

    @property
    def qmin(self) -> int:
        return (self.limits or self._type_limits)[0]

    @property
    def qmax(self) -> int:
        return (self.limits or self._type_limits)[1]

    @property
    def _type_limits(self) -> tuple[int, int]:
        if self.format is NumberFormat.FLOAT8_E4M3:
            return -_E4M3_MAX, _E4M3_MAX
        return (-(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1) if self.signed else (0, 2**self.bits - 1)

    def _limits_fit(self) -> bool:
        return self.limits is None or self._type_limits[0] <= self.qmin <= 0 < self.qmax <= self._type_limits[1]

    def elementwise(self) -> "Policy":
        """Return the number format alone, for values that have been taken out of their tensor."""
        return dataclasses.replace(self, axis=None, block_size=None, pairs=None)

    def can_share_scale_with(self, other: "Policy") -> bool:
        return dataclasses.replace(self, rounding=other.rounding) == other

    def to_dict(self) -> dict[str, Any]:
        content = {**vars(self), "format": self.format.value, "rounding": self.rounding.value}
        pairs = content.pop("pairs")
        return content if pairs is None else content | {"pairs": vars(pairs)}

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> "Policy":
        decoded: dict[str, Any] = {
            "format": NumberFormat(content["format"]),
            "rounding": Rounding(content["rounding"]),
            "limits": content["limits"] and tuple(content["limits"]),
        }
        if pairs := content.get("pairs"):
            decoded["pairs"] = PairLimit(pairs["limit"], tuple(pairs["axes"]))
        return cls(**(content | decoded))
