"""`wNaM`, `wN`, `fp8` and `fp16`: the number formats of weights and activations."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Precision:
    weight_bits: int
    activation_bits: int | None  # None leaves activations in float.
    is_float8: bool = False

    @property
    def is_float16(self) -> bool:
        return self.weight_bits == 16

    @classmethod
    def parse(cls, text: str) -> "Precision":
        if text == "fp8":
            return cls(8, 8, is_float8=True)
        if text == "fp16":
            return cls(16, None)
        match = re.fullmatch(r"w([2-8])(?:a([2-8]|16))?", text)
        if match is None:
            raise ValueError(f"'{text}' is not fp8, wN or wNaM, nor fp16, with N from 2 to 8, and M from 2 to 8 or 16")
        return cls(int(match[1]), int(match[2]) if match[2] else None)
