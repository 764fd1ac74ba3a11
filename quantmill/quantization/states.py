"""What happens at a port, and where an operation runs."""

import enum


class State(enum.Enum):
    INITIAL = "initial"  # Waits for a scale.
    ACTIVATED = "activated"  # Rounds with its own scale.
    PASSIVE = "passive"  # Rounds with its root's scale, or with one derived from other configs.
    OVERLAPPED = "overlapped"  # A fusion or a neighbour already covers this tensor.
    FP32 = "fp32"

    @property
    def rounds(self) -> bool:
        return self in (State.ACTIVATED, State.PASSIVE)


class Platform(enum.Enum):
    QUANTIZED = "quantized"
    FLOAT = "float"
    SHAPE = "shape"  # Shapes, indices and masks, which must stay exact.
