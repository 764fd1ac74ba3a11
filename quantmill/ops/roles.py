"""What an operand means to its op."""

import enum


class Role(enum.Enum):
    DATA = "data"  # Values that tolerate rounding.
    WEIGHT = "weight"  # A layer's weight when it is constant; otherwise data.
    BIAS = "bias"
    SHAPE = "shape"  # Read on the host: sizes, axes, bounds of a slice, Resize scales, trip counts.
    INDEX = "index"  # Picks elements.
    MASK = "mask"  # A condition or an attention mask.
    MEASURED = "measured"  # Only its shape or type is read, as by Shape and CastLike.
