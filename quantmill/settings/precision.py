"""`wNaM`: the widths of weights and activations."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Precision:
    weight_bits: int
    activation_bits: int | None  # None leaves activations in float.

    @classmethod
    def parse(cls, text: str) -> "Precision":
        match = re.fullmatch(r"w(\d+)(?:a(\d+))?", text)
        if match is None:
            raise ValueError(f"'{text}' is not of the form wNaM or wN")
        return cls(int(match[1]), int(match[2]) if match[2] else None)
