"""The histograms of the float activations, collected in one pass over the calibration samples."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from quantmill.data import Batch, Samples
from quantmill.executor import TorchExecutor
from quantmill.graph import PreparedModel
from quantmill.graph.nodes import name_of
from quantmill.quantization import Plan, Port, State
from quantmill.stages.calibration.histogram import Histogram
from quantmill.stages.hooks import run_with_hook
from quantmill.storage import read_versioned_json, write_versioned_json

_FORMAT = 1
_SUMMARY_FILE = "statistics.json"
_COUNTS_FILE = "histograms.safetensors"


@dataclass
class Statistics:
    histograms: dict[str, Histogram]  # A tensor that no sample reached has none.

    def save(self, folder: Path) -> None:
        summaries, tables = [], {}
        for index, (name, histogram) in enumerate(self.histograms.items()):
            extremes = [histogram.low, histogram.high] if histogram.low <= histogram.high else []
            summaries.append({"name": name, "extremes": extremes, "non_finite": histogram.non_finite})
            tables[str(index)] = torch.stack([histogram.bins, histogram.counts])
        write_versioned_json(folder / _SUMMARY_FILE, _FORMAT, {"tensors": summaries})
        save_file(tables, folder / _COUNTS_FILE)

    @classmethod
    def load(cls, folder: Path) -> "Statistics":
        summaries = read_versioned_json(folder / _SUMMARY_FILE, _FORMAT)["tensors"]
        tables = load_file(folder / _COUNTS_FILE)
        histograms = {}
        for index, summary in enumerate(summaries):
            bins, counts = tables[str(index)]
            low, high = summary["extremes"] or (Histogram.low, Histogram.high)
            histograms[summary["name"]] = Histogram(bins, counts, low, high, summary["non_finite"])
        return cls(histograms)


def quantized_activations(ports: Sequence[Port]) -> list[str]:
    """Return the tensors that a group's scale must cover. What a fused Relu cuts off is not among them."""
    quantized = (port.value for port in ports if port.config.state is not State.OVERLAPPED)
    return sorted({name_of(value) for value in quantized if not value.is_initializer()})


def observed_tensors(plan: Plan) -> list[str]:
    return sorted({name for ports in plan.groups().values() for name in quantized_activations(ports)})


def collect_statistics(
    model: PreparedModel,
    names: Sequence[str],
    samples: Samples,
    device: torch.device | str = "cpu",
    extremes_only: bool = False,
) -> Statistics:
    """`extremes_only` saves the counting, for a caller that will use no observer but min-max."""
    histograms: dict[str, Histogram] = {}
    summarize = Histogram.of_extremes if extremes_only else Histogram.of

    def observe(name: str, tensor: torch.Tensor, batch: Batch) -> None:
        found = summarize(batch.unmasked(tensor))
        histograms[name] = histograms[name] + found if name in histograms else found

    run_with_hook(TorchExecutor(model, device), set(names), samples, "Calibrating", observe)
    return Statistics(histograms)
