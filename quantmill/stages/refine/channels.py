"""Per-channel statistics of activations: extremes, power and sensitivity."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch.nn import functional

from quantmill.data import Batch, Samples, first
from quantmill.executor import TorchExecutor
from quantmill.stages.calibration.peaks import Peaks
from quantmill.stages.hooks import halved_if_large
from quantmill.stages.sensitivity import sensitivities

_SENSITIVITY_SAMPLES = 16
# A few samples show only some of the channels that matter.
_SENSITIVITY_FLOOR = 0.05


@dataclass
class Channels:
    """Sums are scaled up to the samples that gave the extremes."""

    highs: torch.Tensor  # The two largest maxima of a sample, 2 x channels, and at least 0.
    lows: torch.Tensor  # The same for the negated minima.
    power: torch.Tensor  # The mean square.
    sensitivity: torch.Tensor  # The outputs' error for a unit of noise on every element.
    nonzero_sensitivity: torch.Tensor  # The same, but zeros are exact at any scale.
    elements: float  # In one channel.


def measure_channels(
    executor: TorchExecutor, axes: Mapping[str, int], peaks: Mapping[str, Peaks], samples: Samples
) -> dict[str, Channels]:
    """Describe the tensors in `axes` that the samples reach. Only those in `peaks` get their extremes."""

    def as_rows(name: str, tensor: torch.Tensor, batch: Batch) -> torch.Tensor:
        last = tensor.movedim(1, -1) if axes[name] == 1 else batch.unmasked(tensor)
        return last.reshape(-1, last.shape[-1])

    few = first(samples, halved_if_large(samples, _SENSITIVITY_SAMPLES))
    sums: dict[str, torch.Tensor] = {}
    elements: dict[str, int] = defaultdict(int)
    for name, tensor, sensitivity, batch in sensitivities(executor, axes.keys(), few):
        values, sensitivity = as_rows(name, tensor, batch), as_rows(name, sensitivity, batch)
        parts = values.square(), sensitivity, sensitivity * (values != 0)
        sums[name] = sums.get(name, 0) + torch.stack([part.sum(0) for part in parts]).nan_to_num(0, 0, 0).cpu()
        elements[name] += len(values)

    def described(name: str) -> Channels:
        highs, lows = functional.pad(peaks[name].values, (0, 0, 0, 1))[:, :2] if name in peaks else torch.zeros(2, 2, 1)
        growth = len(samples) / len(few)
        floored = growth * (sums[name][1:] + _SENSITIVITY_FLOOR * sums[name][1:].median(1, keepdim=True).values)
        return Channels(highs, lows, sums[name][0] / elements[name], floored[0], floored[1], growth * elements[name])

    return {name: described(name) for name in sums}
