"""The histograms, peaks and Hessians of the float activations, collected in one pass over the calibration samples."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from quantmill.data import Batch, Samples
from quantmill.executor import TorchExecutor
from quantmill.graph import PreparedModel
from quantmill.graph.analysis.channel_axes import channels_first
from quantmill.graph.nodes import name_of
from quantmill.quantization import Plan, Port, State
from quantmill.stages.calibration.hessians import Hessian, HessianCollector, Key
from quantmill.stages.calibration.histogram import Histogram
from quantmill.stages.calibration.peaks import Peaks, channel_extremes
from quantmill.stages.hooks import walk_with_hook
from quantmill.stages.linear_ops import as_linear_op
from quantmill.storage import read_versioned_json, write_versioned_json

_FORMAT = 3
_SUMMARY_FILE = "statistics.json"
_COUNTS_FILE = "histograms.safetensors"
_MAX_HESSIAN_BYTES = 1 << 28  # Beyond it GPTQ makes its own pass, which holds those of one block at a time.


@dataclass
class Statistics:
    histograms: dict[str, Histogram] = field(default_factory=dict)  # A tensor that no sample reached has none.
    peaks: dict[str, Peaks] = field(default_factory=dict)
    hessians: dict[Key, Hessian] = field(default_factory=dict)

    def __or__(self, other: "Statistics") -> "Statistics":
        return Statistics(self.histograms | other.histograms, self.peaks | other.peaks, self.hessians | other.hessians)

    def without(self, names: Collection[str]) -> "Statistics":
        kept = [name for name in self.histograms if name not in names]
        hessians = {key: hessian for key, hessian in self.hessians.items() if key[0] not in names}
        histograms, peaks = {name: self.histograms[name] for name in kept}, {name: self.peaks[name] for name in kept}
        return Statistics(histograms, peaks, hessians)

    @classmethod
    def of_peaks(cls, peaks: Mapping[str, Peaks]) -> "Statistics":
        """Its histograms hold only the extremes."""
        ends = {name: item.values.amax((1, 2)).tolist() for name, item in peaks.items()}
        return cls({name: Histogram(low=-low, high=high) for name, (high, low) in ends.items()}, dict(peaks))

    def save(self, folder: Path) -> None:
        summaries, tables = [], {}
        for index, (name, histogram) in enumerate(self.histograms.items()):
            extremes = [histogram.low, histogram.high] if histogram.low <= histogram.high else []
            peaks = self.peaks[name]
            summary = {"name": name, "extremes": extremes, "non_finite": histogram.non_finite}
            summaries.append(summary | {"axis": peaks.axis, "count": peaks.count})
            tables[f"{index}.peaks"], tables[f"{index}.owners"] = peaks.values.contiguous(), peaks.owners.contiguous()
            tables[str(index)] = torch.stack([histogram.bins, histogram.counts])
        tables |= {f"{index}.hessian": hessian.sums for index, hessian in enumerate(self.hessians.values())}
        hessians = [[*key, hessian.rows] for key, hessian in self.hessians.items()]
        write_versioned_json(folder / _SUMMARY_FILE, _FORMAT, {"tensors": summaries, "hessians": hessians})
        save_file(tables, folder / _COUNTS_FILE)

    @classmethod
    def load(cls, folder: Path) -> "Statistics":
        stored = read_versioned_json(folder / _SUMMARY_FILE, _FORMAT)
        tables = load_file(folder / _COUNTS_FILE)
        histograms, peaks = {}, {}
        for index, summary in enumerate(stored["tensors"]):
            bins, counts = tables[str(index)]
            low, high = summary["extremes"] or (Histogram.low, Histogram.high)
            histograms[summary["name"]] = Histogram(bins, counts, low, high, summary["non_finite"])
            values, owners = tables[f"{index}.peaks"], tables[f"{index}.owners"]
            peaks[summary["name"]] = Peaks(summary["axis"], values, owners, summary["count"])
        hessians = {
            (name, node): Hessian(tables[f"{index}.hessian"], rows)
            for index, (name, node, rows) in enumerate(stored["hessians"])
        }
        return cls(histograms, peaks, hessians)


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
    axes: Mapping[str, int] | None = None,
    with_hessians: bool = False,
) -> Statistics:
    """`extremes_only` saves the counting. `axes` gives channel axes in place of those that the graph suggests."""
    histograms, peaks = dict[str, Histogram](), dict[str, Peaks]()
    axes = axes or dict.fromkeys(map(name_of, channels_first(model.ir) if names else ()), 1)
    ops = filter(None, map(as_linear_op, model.ir.graph.all_nodes())) if with_hessians and names else ()
    collector, observed = HessianCollector(ops, len(samples)), set(names)
    if sum(collector.bytes.values()) > _MAX_HESSIAN_BYTES:
        collector = HessianCollector((), len(samples))

    def observe(name: str, tensor: torch.Tensor, batch: Batch) -> None:
        collector.add(name, tensor, batch)
        if name not in observed:
            return
        ends = channel_extremes(tensor, batch, axes.get(name, -1))
        is_finite = bool(ends.isfinite().all())
        if extremes_only and is_finite and not batch.padding:
            high, low = ends.amax((1, 2)).tolist()
            found = Histogram(low=-low, high=high)
        else:
            found = (Histogram.of_extremes if extremes_only else Histogram.of)(batch.unmasked(tensor))
        histograms[name] = histograms[name] + found if name in histograms else found
        if not is_finite:
            ends = channel_extremes(tensor.float().nan_to_num(0, 0, 0), batch, axes.get(name, -1))
        tops = Peaks.of(ends, axes.get(name, -1))
        peaks[name] = peaks[name] + tops if name in peaks else tops

    hessians, watched = dict[Key, Hessian](), observed | collector.bytes.keys()
    for done in walk_with_hook(TorchExecutor(model, device), watched, samples, "Calibrating", observe):
        hessians |= collector.take(done)
    return Statistics(histograms, peaks, hessians)
