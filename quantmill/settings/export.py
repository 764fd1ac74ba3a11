"""The settings of export."""

from dataclasses import dataclass

from quantmill.errors import InputError
from quantmill.settings.precision import Precision
from quantmill.settings.target import Target

LOWEST_OPSET = 13  # The first with a scale for each channel.
FLOAT8_OPSET = 19
BLOCKS_OPSET = 21  # Also the first with 4- and 16-bit integers.


@dataclass(frozen=True)
class ExportSettings:
    opset: int | None = None  # By default, the lowest that suffices.
    encodings: str | None = None  # The encodings.json of an earlier run, to export again without calibrating.

    def require_fits(self, target: Target, precision: str) -> None:
        """Refuse an opset that is too low whatever the model is."""
        needed = _opset_for(target, target.precision(precision))
        if self.opset is not None and self.opset < needed:
            raise InputError(
                f"export.opset is {self.opset}, but precision={precision} needs {needed} or more. "
                "Raise it, or leave it out for the lowest that suffices."
            )


def _opset_for(target: Target, precision: Precision) -> int:
    if precision.is_float8:
        return FLOAT8_OPSET
    if precision.activation_bits is None:
        is_new = any(rule.blocks for rule in target.rules)
    else:
        is_new = not 4 < precision.activation_bits <= 8
    return BLOCKS_OPSET if is_new or precision.weight_bits <= 4 else LOWEST_OPSET
