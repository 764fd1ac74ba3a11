"""The Hessians that GPTQ needs: sums of outer products of each layer's input rows."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch.nn import functional

from quantmill.data import Batch
from quantmill.graph.nodes import name_of
from quantmill.ops.onednn import product
from quantmill.stages.linear_ops import LinearOp

# The name of the input, and that of the node if it is a Conv. Matrix products that read the same tensor share one.
Key = tuple[str, str]

# A wider layer is cut into independent parts, so that time and memory grow with its width and not its square.
# Wider parts gain nothing for 8-bit weights.
PART_WIDTH, PART_WIDTH_UNDER_8_BITS = 384, 768
_ROWS_PER_INPUT = 6
_MIN_ROWS = 2048
_ROWS_AT_ONCE = 256  # With fewer, adding to the sums takes longer than the products.
_NARROW = 128


@dataclass(frozen=True)
class Hessian:
    sums: torch.Tensor  # Parts x inputs x inputs.
    rows: int
    max_width: int = PART_WIDTH
    divisors: torch.Tensor | float = 1.0  # By input channel, since the sums were taken.

    def divided(self, factors: torch.Tensor) -> "Hessian":
        return replace(self, divisors=self.divisors * factors)

    def of(self, op: LinearOp, device: torch.device | str) -> torch.Tensor:
        if not isinstance(self.divisors, torch.Tensor):
            return self.sums.to(device)
        by_input = self.divisors.repeat_interleave(math.prod(op.shape[2:])).reshape(op.groups, 1, -1)
        factors = cut(1 / by_input, self.max_width).to(device)
        return (self.sums.to(device) * factors).mul_(factors.mT)


def key_of(op: LinearOp) -> Key:
    return name_of(op.input), name_of(op.node) if op.node.op_type == "Conv" else ""


def parts(inputs: int, max_width: int) -> tuple[int, int]:
    """Return how many parts a layer with so many inputs has, and their width."""
    count = math.ceil(inputs / max_width)
    return count, math.ceil(inputs / count)


def cut(matrices: torch.Tensor, max_width: int, fill: float = 0) -> torch.Tensor:
    """From groups x rows x inputs to (groups x parts) x inputs of a part x rows."""
    count, width = parts(matrices.shape[-1], max_width)
    missing = count * width - matrices.shape[-1]
    padded = functional.pad(matrices, (0, missing), value=fill) if missing else matrices
    return padded.mT.reshape(len(matrices) * count, width, -1)


class HessianCollector:
    """A forward hook. It draws each layer's rows evenly from all samples."""

    def __init__(self, ops: Iterable[LinearOp], samples: int, max_width: int = PART_WIDTH) -> None:
        self._samples, self._max_width = samples, max_width
        self._consumers: dict[str, list[LinearOp]] = defaultdict(list)
        self.bytes: dict[str, int] = defaultdict(int)  # By input.
        for (name, _), op in {key_of(op): op for op in ops if op.row_length}.items():
            count, width = parts(op.row_length, max_width)
            self._consumers[name].append(op)
            self.bytes[name] += 4 * op.groups * count * width**2
        self._pending: dict[LinearOp, list[torch.Tensor]] = defaultdict(list)
        self._found: dict[LinearOp, Hessian] = {}

    def add(self, name: str, tensor: torch.Tensor, batch: Batch) -> None:
        for op in self._consumers.get(name, ()):
            width = parts(op.row_length, self._max_width)[1]
            rows = max(_MIN_ROWS, _ROWS_PER_INPUT * width) * batch.count / self._samples
            self._pending[op].append(op.sample_rows(op.unmasked(tensor, batch), math.ceil(rows)).float())
            if sum(part.shape[1] for part in self._pending[op]) >= _ROWS_AT_ONCE:
                self._flush(op)

    def take(self, names: Iterable[str]) -> dict[Key, Hessian]:
        """Hand over the Hessians of the layers that read these tensors, if any sample reached them."""
        taken = {}
        for op in (op for name in sorted(names) for op in self._consumers.get(name, ())):
            self._flush(op)
            if (found := self._found.pop(op, None)) is not None:
                taken[key_of(op)] = replace(found, sums=found.sums.cpu())
        return taken

    def _flush(self, op: LinearOp) -> None:
        pending = self._pending.pop(op, [])
        if not (rows := sum(part.shape[1] for part in pending)):
            return
        columns = cut(pending[0] if len(pending) == 1 else torch.cat(pending, 1), self._max_width).contiguous()
        count, width, _ = columns.shape
        found = self._found.get(op) or Hessian(columns.new_zeros(count, width, width), 0, self._max_width)
        if width < _NARROW:  # As in a depthwise Conv: many small problems.
            found.sums.baddbmm_(columns, columns.mT)
        else:
            for sums, part in zip(found.sums, columns, strict=True):
                sums += product(part, part.T)
        self._found[op] = replace(found, rows=found.rows + rows)
