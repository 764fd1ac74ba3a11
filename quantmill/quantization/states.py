"""The quantization state of a port, and the platform of an operation."""

import enum


class State(enum.Enum):
    """Whether a config quantizes its tensor, and whose scale it uses.

    Attributes:
        INITIAL: Not calibrated yet.
        ACTIVATED: Quantizes with its own scale.
        PASSIVE: Quantizes with the scale of `dominated_by` or, as a bias does, with one derived from other configs.
        OVERLAPPED: Does nothing, since the tensor is inside a fused kernel or a neighbour quantizes it.
        FP32: Stays in float.
    """

    INITIAL = "initial"
    ACTIVATED = "activated"
    PASSIVE = "passive"
    OVERLAPPED = "overlapped"
    FP32 = "fp32"

    @property
    def rounds(self) -> bool:
        """Whether a config in this state fake-quantizes its tensor."""
        return self in (State.ACTIVATED, State.PASSIVE)


class Platform(enum.Enum):
    QUANTIZED = "quantized"
    FLOAT = "float"
    FLOAT16 = "float16"  # Unless export finds that it needs float32.
    SHAPE = "shape"  # Shapes, indices and masks, which must stay exact.
