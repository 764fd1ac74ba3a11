"""The settings of export."""

from dataclasses import dataclass

from quantmill.errors import InputError, require_choice
from quantmill.settings.precision import Precision
from quantmill.settings.target import Target

LOWEST_OPSET = 13  # The first with a scale for each channel.
FLOAT8_OPSET = FLOAT16_SCALES_OPSET = 19
BLOCKS_OPSET = 21  # Also the first with 4- and 16-bit integers.


@dataclass(frozen=True)
class ExportSettings:
    opset: int | None = None  # By default, the lowest that suffices.
    encodings: str | None = None  # The encodings.json of an earlier run, to export again without calibrating.
    float_type: str = "float32"  # Of all that is not quantized.

    def __post_init__(self) -> None:
        require_choice("export.float_type", self.float_type, ["float32", "float16"])

    def require_fits(self, target: Target, precision: str) -> None:
        """Refuse a float type that the target lacks, and an opset that is too low whatever the model is."""
        if self.float_type == "float16" and "fp16" not in target.precisions:
            raise InputError(
                f"export.float_type=float16 does not run on target={target.name}, whose precisions lack fp16. "
                "Leave it out, or use target=onnxruntime, onnxruntime-cuda or tensorrt."
            )
        needed = _opset_for(target, target.precision(precision))
        if self.opset is not None and self.opset < needed:
            raise InputError(
                f"export.opset is {self.opset}, but precision={precision} needs {needed} or more. "
                "Raise it, or leave it out for the lowest that suffices."
            )


def _opset_for(target: Target, precision: Precision) -> int:
    if precision.is_float16:
        return LOWEST_OPSET
    if precision.is_float8:
        return FLOAT8_OPSET
    if precision.activation_bits is None:
        is_new = any(rule.blocks for rule in target.rules)
    else:
        is_new = not 4 < precision.activation_bits <= 8
    return BLOCKS_OPSET if is_new or precision.weight_bits <= 4 else LOWEST_OPSET
