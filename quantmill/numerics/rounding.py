"""Ways to round to a whole number."""

import enum

import torch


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
