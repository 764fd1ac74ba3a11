"""Applies the refinements in turn. `auto` keeps each only if it lowers the error on held-out samples."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import onnx_ir as ir
import torch

from quantmill.backends import backend_of
from quantmill.data import Split, first
from quantmill.errors import InputError
from quantmill.executor import TorchExecutor
from quantmill.findings import Findings
from quantmill.graph import PreparedModel
from quantmill.graph.analysis.compared_tensors import compared_names, fitted_names
from quantmill.quantization import Plan
from quantmill.settings import Settings
from quantmill.stages.calibration import (
    Statistics,
    calibrate,
    collect_statistics,
    needs_only_extremes,
    observed_tensors,
)
from quantmill.stages.dispatch import dispatch
from quantmill.stages.dispatch.overrides import overridden
from quantmill.stages.refine.bias_correction import correct_biases
from quantmill.stages.refine.cross_layer_equalization import equalizing_factors
from quantmill.stages.refine.float_fallback import spare_light_runs, spared_again
from quantmill.stages.refine.gptq import round_weights
from quantmill.stages.refine.im2col import unfold_convolutions
from quantmill.stages.refine.outlier_split import bypass_outliers
from quantmill.stages.refine.reconstruction import needs_reconstruction, reconstruct_layers
from quantmill.stages.refine.regions import Region
from quantmill.stages.refine.rescaler import rescale
from quantmill.stages.refine.smoothquant import smoothing_factors
from quantmill.stages.sqnr import Evaluator

_SAMPLES_TO_JUDGE_ON = 24
_WEIGHT_NOISE_AFTER_GPTQ = 0.25

Snapshot = tuple[Plan, Statistics]


@dataclass(frozen=True)
class RefinedSqnr:
    """The simulated SQNR after refinement, from which the fallback tells whether it needs to look."""

    sqnr_db: float
    on_tokens: bool


@torch.no_grad()
def refine(
    plan: Plan,
    statistics: Statistics,
    settings: Settings,
    data: Split,
    device: torch.device | str = "cpu",
) -> tuple[Plan, Findings, RefinedSqnr | None]:
    """Return the refined plan, whose model may be a new one, and what each refinement gained on `data.select`.

    Of `settings` it reads refine, calibration, target, precision, overrides and whether there is a search.
    """
    is_auto, select = settings.refine.method == "auto", data.select
    steps = _Refinements(settings, data, device)
    refinements = steps.in_order()
    if not is_auto:
        refinements = {settings.refine.method: refinements[settings.refine.method]}
    elif settings.target.weights.per_channel:
        del refinements["equalization"]  # With a scale for each channel there is nothing to even out.
    judge = Evaluator(TorchExecutor(plan, device), select, _SAMPLES_TO_JUDGE_ON)
    sqnr_db = judge.sqnr_db(TorchExecutor(plan, device))
    findings, verdicts, gains = Findings(), [], []
    for name, refinement in refinements.items():
        candidate = refinement(plan, statistics)
        if candidate is None:
            if not is_auto:
                verdicts.append(f"{name} found nothing to change")
            continue
        gain = judge.sqnr_db(TorchExecutor(candidate[0], device)) - sqnr_db
        is_kept = gain > 0 or not is_auto
        if is_kept:
            (plan, statistics), sqnr_db = candidate, sqnr_db + gain
        findings.metrics[f"{name}_gain_db"] = gain if is_kept else 0.0
        gains.append({"name": name, "gain_db": gain, "kept": is_kept})
        verdicts.append(f"{name} {gain:+.1f} dB" + ("" if is_kept else " (dropped)"))
        del candidate  # A dropped one would otherwise hold its tensors while the next is made.
    findings.details["refinements"] = gains
    findings.warnings += steps.warnings
    if verdicts:
        findings.notes.append(f"Refinement, simulated on held-out samples: {', '.join(verdicts)}.")
    if fitted_names(plan.model.ir) != compared_names(plan.model.ir):  # Logits say little of their probabilities' SQNR.
        return plan, findings, None
    return plan, findings, RefinedSqnr(sqnr_db, next(first(select, 1).batches()).is_tokens)


class _Refinements:
    def __init__(self, settings: Settings, data: Split, device: torch.device | str) -> None:
        self._settings, self._device = settings, device
        self._samples, self._select, self._fit = data.calibration, data.select, data.fit
        self.warnings: list[str] = []

    def in_order(self) -> dict[str, Callable[[Plan, Statistics], Snapshot | None]]:
        """Those that change the graph come first, as they undo any rounding."""
        samples, device = self._samples, self._device
        weight_noise = _WEIGHT_NOISE_AFTER_GPTQ if self._settings.refine.method == "auto" else 1.0
        return {
            "bypass": lambda plan, seen: self._recalibrated(bypass_outliers(plan, samples, device), plan, seen),
            "unfolding": self._unfolded,
            "sparing": self._spared,
            "equalization": lambda plan, seen: self._rescaled(plan, seen, equalizing_factors(plan)),
            "smoothing": lambda plan, seen: self._rescaled(
                plan, seen, smoothing_factors(plan, samples, device, weight_noise)
            ),
            "gptq": lambda plan, seen: _paired(round_weights(plan, samples, device), seen),
            "bias_correction": lambda plan, seen: _paired(correct_biases(plan, samples, device), seen),
            "reconstruction": self._reconstructed,
        }

    def _reconstructed(self, plan: Plan, statistics: Statistics) -> Snapshot | None:
        settings = self._settings
        is_auto = settings.refine.method == "auto"
        if is_auto and not (settings.tries_reconstruction and needs_reconstruction(plan, self._fit)):
            return None
        try:
            return _paired(reconstruct_layers(plan, self._fit, self._device), statistics)
        except InputError as error:  # It alone reads the later samples, and needs room on a disk.
            if not is_auto:
                raise
            self.warnings.append(f"Reconstruction was left out. {error}")
            return None

    def _unfolded(self, plan: Plan, statistics: Statistics) -> Snapshot | None:
        rules = (rule for rule in self._settings.target.rules if "MatMul" in rule.ops)
        if not any("input" in rule.ports and "output" not in rule.ports for rule in rules):
            return None
        model = unfold_convolutions(plan, self._samples, self._device, self._overridden(plan))
        return self._recalibrated(model, plan, statistics)

    def _spared(self, plan: Plan, statistics: Statistics) -> Snapshot | None:
        target, is_auto = self._settings.target, self._settings.refine.method == "auto"
        if not target.integer_kernels or (is_auto and not backend_of(target).plans_for_cpu):
            return None
        return _paired(spare_light_runs(plan, self._samples, self._device, self._overridden(plan)), statistics)

    def _overridden(self, plan: Plan) -> Collection[ir.Node]:
        return overridden(list(plan.model.ir.graph.all_nodes()), self._settings.early_overrides)

    def _rescaled(self, plan: Plan, statistics: Statistics, factors: dict[Region, torch.Tensor]) -> Snapshot | None:
        if not factors:
            return None
        model, changed = rescale(plan.model, factors)
        return self._recalibrated(model, plan, statistics, changed)

    def _recalibrated(
        self, model: PreparedModel | None, earlier: Plan, statistics: Statistics, changed: Collection[str] = ()
    ) -> Snapshot | None:
        if model is None:
            return None
        settings = self._settings
        plan = spared_again(dispatch(model, settings.target, settings.precision, settings.early_overrides), earlier)
        kept = {name: histogram for name, histogram in statistics.histograms.items() if name not in changed}
        missing = [name for name in observed_tensors(plan) if name not in kept]
        extremes_only = needs_only_extremes(settings.calibration)
        fresh = collect_statistics(model, missing, self._samples, self._device, extremes_only)
        statistics = Statistics(kept | fresh.histograms)
        return calibrate(plan, statistics, settings.calibration, self._select, self._device), statistics


def _paired(plan: Plan | None, statistics: Statistics) -> Snapshot | None:
    return None if plan is None else (plan, statistics)
