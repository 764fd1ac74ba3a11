"""A limit on the sum of two neighbouring weights.

Without VNNI, x86 kernels multiply uint8 by int8 with VPMADDUBSW, which adds each two neighbouring products in a
saturating int16. That is exact for every input if no pair of quantized weights sums to more than 32767 // 255 = 128 in
magnitude. Weights of opposite signs never do.
"""

from dataclasses import dataclass

import torch
from torch.nn import functional

SAFE_PAIR_SUM = 128


@dataclass(frozen=True)
class PairLimit:
    limit: int
    axes: tuple[int, ...]  # The weight's reduction axes in the kernel's order, the innermost last.

    def sums(self, weight: torch.Tensor) -> torch.Tensor:
        """Return, for each element, the sum of its pair."""
        rows = self._rows(weight.clone())
        first, second = _halves(rows)
        second.copy_(first.add_(second))
        return self._restored(rows, weight)

    def enforce(self, quantized: torch.Tensor) -> torch.Tensor:
        """Clip each pair to the limit, taking half of the excess from each value. May overwrite `quantized`."""
        rows = self._rows(quantized)
        first, second = _halves(rows)
        excess = functional.softshrink(first + second, self.limit)
        # Most weights have none. Asking a GPU would stall it for longer than the rest takes.
        if excess.is_cpu and not excess.any():
            return quantized
        half = excess.div(2, rounding_mode="trunc")
        first.sub_(half)
        second.sub_(excess.sub_(half))
        return self._restored(rows, quantized)

    def bounds(self, steps: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return integer bounds within which each element is safe, whatever the other of its pair does within its own.

        `steps` is the weight divided by its scale. The two of a pair get equal room to move.
        """
        rows = self._rows(steps / 2)
        first, second = _halves(rows)
        second.copy_(first.sub_(second)).neg_()
        centres = self._restored(rows.round_(), steps)
        return centres - self.limit // 2, centres + self.limit // 2

    def _rows(self, tensor: torch.Tensor) -> torch.Tensor:
        """Put the pairs along the last axis. Only after an axis of odd length does a pair span two axes."""
        moved = tensor.movedim(self.axes, self._last_axes)
        return moved.flatten(-len(self.axes)) if moved.shape[-1] % 2 else moved

    def _restored(self, rows: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        return rows.reshape(like.movedim(self.axes, self._last_axes).shape).movedim(self._last_axes, self.axes)

    @property
    def _last_axes(self) -> tuple[int, ...]:
        return tuple(range(-len(self.axes), 0))


def _halves(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return rows[..., :-1:2], rows[..., 1::2]
