"""The signal-to-quantization-noise ratio (SQNR) of one model's tensors against another's."""

import math
import zlib
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import torch

from quantmill import ops
from quantmill.data import Batch, Samples, first
from quantmill.executor import TorchExecutor
from quantmill.graph.analysis.compared_tensors import fitted_names
from quantmill.graph.analysis.selections import held_names
from quantmill.quantization import Plan
from quantmill.stages.batches import with_bounded_logits
from quantmill.stages.blocks import walk

# Equal tensors would give infinity, and a NaN nothing; neither fits in JSON or MLflow.
SQNR_LIMIT_DB = 150.0
# An output that masks some choices holds values like -3.4e38, which would drown every error.
_MASK_BELOW = -1e8
_CHUNK = 1 << 17  # Stays in the cache; a language model's logits would not.
_MAX_COMPARED = 1 << 18  # Elements of one output for one sample, in a simulation that chooses between plans.


@dataclass
class ErrorSums:
    """Running sums over all the elements of one tensor."""

    signal: float = 0.0
    noise: float = 0.0
    power: float = 0.0

    def add(self, reference: torch.Tensor, result: torch.Tensor) -> None:
        if reference.shape != result.shape:
            self.noise = math.inf
            return
        for parts in zip(reference.flatten().split(_CHUNK), result.detach().flatten().split(_CHUNK), strict=True):
            self._add_flat(*(part.double() for part in parts))

    def _add_flat(self, reference: torch.Tensor, result: torch.Tensor) -> None:
        if len(reference) and not _MASK_BELOW < reference.amin() <= reference.amax() < math.inf:
            reference, result = reference[kept := is_unmasked(reference)], result[kept]
        error = reference - result
        self.signal += float(reference @ reference)
        self.noise += float(error @ error)
        self.power += float(result @ result)

    @property
    def sqnr_db(self) -> float:
        if self.noise == 0:
            return SQNR_LIMIT_DB
        if self.signal == 0 or not math.isfinite(self.noise):
            return -SQNR_LIMIT_DB
        return max(-SQNR_LIMIT_DB, min(SQNR_LIMIT_DB, 10 * math.log10(self.signal / self.noise)))

    @property
    def cosine(self) -> float:
        if self.signal * self.power == 0 or not math.isfinite(self.noise):
            return float(self.noise == 0)
        return (self.signal + self.power - self.noise) / (2 * math.sqrt(self.signal * self.power))


def as_numbers(output: Any) -> torch.Tensor:
    """An output with no float tensor before it is compared itself, though it may be a sequence, a map or text."""
    if isinstance(output, dict):
        return torch.tensor(list(output.values()))
    if output is None or isinstance(output, list):
        return torch.cat([as_numbers(item).flatten() for item in output or ()] or [torch.zeros(0)])
    tensor = ops.to_torch(output)
    if isinstance(tensor, torch.Tensor):
        return tensor
    return torch.tensor([float(zlib.crc32(str(item).encode())) for item in tensor.flat])


def is_unmasked(reference: torch.Tensor) -> torch.Tensor:
    """Return which elements are values, and not masks."""
    return reference.isfinite() & (reference.float() > _MASK_BELOW)


class SqnrMeter:
    def __init__(self, names: list[str], lenient: Collection[str] = ()) -> None:
        """A NaN in a `lenient` tensor counts as a lost element. In any other it gives the lowest SQNR."""
        self.names, self._lenient = names, lenient
        self.tensors: dict[str, ErrorSums] = defaultdict(ErrorSums)

    def add(self, reference: Mapping[str, Any], result: Mapping[str, Any], batch: Batch) -> None:
        for name in self.names:
            expected, actual = (_real_part(as_numbers(side[name]), batch) for side in (reference, result))
            self.tensors[name].add(expected, actual.nan_to_num(0, 0, 0) if name in self._lenient else actual)

    @property
    def worst(self) -> str:
        return min(self.names, key=lambda name: self.tensors[name].sqnr_db)

    @property
    def sqnr_db(self) -> float:
        return self.tensors[self.worst].sqnr_db


def _real_part(tensor: torch.Tensor, batch: Batch) -> torch.Tensor:
    rows = batch.unmasked(tensor)
    return (batch.trim(tensor) if rows is tensor else rows).cpu()


class Evaluator:
    """Measures the SQNR of a model's simulations on a few samples, whose float results it computes once."""

    def __init__(self, executor: TorchExecutor, samples: Samples, max_samples: int) -> None:
        self._names, held = fitted_names(executor.plan.model.ir), held_names(executor.plan.model.ir)
        samples = with_bounded_logits(first(samples, max_samples), executor.plan.model)
        self._device, batches = executor.device, list(samples.batches())
        self._references: dict[str, list[torch.Tensor]] = defaultdict(list)
        selections = defaultdict(list)

        def keep(name: str, output: Any, batch: Batch) -> None:
            if name in held:
                selections[name].append(output.clone())
            if name in self._names:
                self._references[name].append(_thinned(output, batch).clone())

        for _ in walk(executor.plan, self._device, lambda: batches, self._names + held, keep):
            pass
        self._batches = [
            replace(batch, inputs=batch.inputs | {name: values[index] for name, values in selections.items()})
            for index, batch in enumerate(batches)
        ]

    @torch.no_grad()
    def sqnr_db(self, executor: TorchExecutor) -> float:
        """With the executor's delegates."""
        sums = {name: ErrorSums() for name in self._references}
        for index, batch in enumerate(self._batches):
            for name, output in executor.run(batch.inputs, list(sums)).items():
                sums[name].add(self._references[name][index], _thinned(output, batch))
        return min((item.sqnr_db for item in sums.values()), default=SQNR_LIMIT_DB)

    def plan_sqnr_db(self, plan: Plan) -> float:
        """Block by block, which quantizes each weight once."""
        sums = {name: ErrorSums() for name in self._references}
        references = {name: iter(values) for name, values in self._references.items()}

        def compare(name: str, output: Any, batch: Batch) -> None:
            if (reference := next(references[name], None)) is not None:
                sums[name].add(reference, _thinned(output, batch))

        for _ in walk(plan, self._device, lambda: self._batches, sums.keys(), compare, quantized=True):
            pass
        return min((item.sqnr_db for item in sums.values()), default=SQNR_LIMIT_DB)


def _thinned(output: Any, batch: Batch) -> torch.Tensor:
    """Take evenly spaced elements of a large output, such as a language model's logits, from every channel."""
    tensor = _real_part(as_numbers(output), batch)
    if tensor.numel() <= (most := _MAX_COMPARED * batch.count):
        return tensor
    step = next(step for step in count(tensor.numel() // most) if math.gcd(step, tensor.numel()) == 1)
    return tensor.flatten()[::step]
