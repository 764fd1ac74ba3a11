"""A matrix in asymmetric blocks, packed as MatMulNBits takes it, and the folder that holds a model's."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Self

import torch
from safetensors import safe_open
from safetensors.torch import save

from quantmill.storage import require_readable

TENSORS = "values", "scales", "zero_points"
_FORMAT = 1
_MIN_BLOCK = 16  # The kernel's.


@dataclass(frozen=True)
class BlockFormat:
    bits: int
    block_size: int

    @classmethod
    def fitting(cls, inputs: int, bits: int, block_size: int) -> Self | None:
        """Return it with the largest blocks that fill a row. At 8 bits, blocks of twice the size lose nothing."""
        size = min(block_size * (2 if bits == 8 else 1), inputs & -inputs)
        return cls(bits, size) if size >= _MIN_BLOCK else None

    @property
    def top(self) -> int:
        return 2**self.bits - 1

    def bytes_of(self, shape: tuple[int, int]) -> int:
        blocks = shape[0] // self.block_size
        return shape[1] * (shape[0] * self.bits // 8 + 2 * blocks + -(-blocks * self.bits // 8))


@dataclass(frozen=True)
class Packed:
    values: torch.Tensor  # uint8: outputs x blocks x bytes.
    scales: torch.Tensor  # float16: outputs x blocks.
    zero_points: torch.Tensor  # uint8: outputs x bytes.
    bits: int
    input_scales: torch.Tensor | None = None  # The weights were multiplied by these, so the input is to be divided.

    @classmethod
    def of(cls, values: torch.Tensor, scales: torch.Tensor, zero_points: torch.Tensor, bits: int) -> Self:
        """`values` is blocks x block size x outputs, and the other two are blocks x 1 x outputs."""
        parts = _pack(values.permute(2, 0, 1), bits), scales[:, 0].T.half(), _pack(zero_points[:, 0].T, bits)
        values, scales, zero_points = (part.contiguous().cpu() for part in parts)
        return cls(values, scales, zero_points, bits)

    @classmethod
    def joined(cls, parts: Iterable[Self]) -> Self:
        """Put the outputs of several side by side."""
        parts = list(parts)
        values, scales, zero_points = (torch.cat([vars(part)[name] for part in parts]) for name in TENSORS)
        return cls(values, scales, zero_points, parts[0].bits)

    @property
    def format(self) -> BlockFormat:
        return BlockFormat(self.bits, self.values.shape[2] * 8 // self.bits)

    def unpacked_zero_points(self) -> torch.Tensor:
        return _unpack(self.zero_points, self.bits)[:, : self.scales.shape[1]]

    def dequantized(self, device: torch.device | str = "cpu") -> torch.Tensor:
        """Return it as inputs x outputs, for the float model's input."""
        steps = _unpack(self.values.to(device), self.bits).float()
        steps -= self.unpacked_zero_points().to(device)[:, :, None]
        rows = steps.mul_(self.scales.to(device)[:, :, None]).flatten(1)
        return (rows if self.input_scales is None else rows.div_(self.input_scales.to(device))).T


class PackedWeights:
    """One file a matrix, each of which appears whole or not at all. So the folder is also a checkpoint."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def __contains__(self, key: str) -> bool:
        return self._file(key).is_file()

    def __getitem__(self, key: str) -> Packed:
        with safe_open(self._file(key), "pt") as file:
            facts, names = file.metadata(), file.keys()
            require_readable(str(self._file(key)), int(facts["format_version"]), _FORMAT)
            return Packed(**{name: file.get_tensor(name) for name in names}, bits=int(facts["bits"]))

    def __setitem__(self, key: str, packed: Packed) -> None:
        facts = {"format_version": str(_FORMAT), "bits": str(packed.bits)}
        tensors = {name: part for name, part in vars(packed).items() if isinstance(part, torch.Tensor)}
        (partial := self._file(key).with_suffix(".partial")).write_bytes(save(tensors, facts))
        partial.replace(self._file(key))

    def files(self) -> list[Path]:
        return sorted(self.folder.glob(self._file("*").name))

    def _file(self, key: str) -> Path:
        return self.folder / f"matrix-{key}.safetensors"


def _pack(values: torch.Tensor, bits: int) -> torch.Tensor:
    """The first value takes a byte's lowest bits."""
    padded = torch.nn.functional.pad(values.to(torch.uint8), (0, -values.shape[-1] % (8 // bits)))
    count = 8 // bits
    return reduce(torch.bitwise_or, (padded[..., place::count] << place * bits for place in range(count)))


def _unpack(packed: torch.Tensor, bits: int) -> torch.Tensor:
    return torch.stack([(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], -1).flatten(-2)
