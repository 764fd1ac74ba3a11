"""Applies the refinements in turn. `auto` keeps each only if it raises the SQNR on the validation samples."""

from dataclasses import dataclass

import torch

from quantmill.data import Split, first
from quantmill.errors import InputError
from quantmill.executor import TorchExecutor
from quantmill.findings import Findings
from quantmill.graph.analysis.compared_tensors import compared_names, fitted_names
from quantmill.plugins import blamed_on
from quantmill.quantization import Plan
from quantmill.settings import Settings
from quantmill.settings.methods import REFINEMENTS
from quantmill.stages.biases import settle_biases
from quantmill.stages.calibration import Statistics
from quantmill.stages.calibration.takeover import has_source_weights
from quantmill.stages.hooks import halved_if_large
from quantmill.stages.refine.context import CannotPay, RefineContext
from quantmill.stages.rng import repeatable
from quantmill.stages.sqnr import Evaluator

_VALIDATION_SAMPLES = 24
# Until GPTQ has run, the weights' error can hide what a refinement does for the activations.
_REPAIRED_BY_GPTQ_DB = 1.5


@dataclass(frozen=True)
class RefinedSqnr:
    """The simulated SQNR after refinement, which tells whether the mixed-precision fallback has to run."""

    sqnr_db: float
    on_tokens: bool


@torch.no_grad()
def refine(
    plan: Plan, statistics: Statistics, settings: Settings, data: Split, device: torch.device | str = "cpu"
) -> tuple[Plan, Findings, RefinedSqnr | None]:
    """Return the refined plan, whose model may be a new one, and what each refinement gained on `data.select`."""
    is_auto = settings.refine.method == "auto"
    evaluator = Evaluator(TorchExecutor(plan, device), data.select, halved_if_large(data.select, _VALIDATION_SAMPLES))
    sqnr_db = evaluator.plan_sqnr_db(plan)
    findings, verdicts, gains = Findings(), [], []
    # A source's own quantization may be the result of training, which refinement would undo.
    for name in [settings.refine.method] if not is_auto else [] if has_source_weights(plan) else REFINEMENTS.in_order():
        context = RefineContext(settings, data, device, statistics, findings.warnings)
        try:
            candidate = _apply(name, plan.copy(), context)
        except CannotPay:
            findings.metrics[f"{name}_gain_db"] = 0.0
            continue
        if candidate is None or (is_auto and plan.model.encodings and candidate.model is not plan.model):
            if not is_auto:
                verdicts.append(f"{name} found nothing to change")
            continue
        settle_biases(candidate)
        traits = REFINEMENTS.traits(name) if is_auto else {}
        after_db = evaluator.plan_sqnr_db(candidate)
        gain = after_db - sqnr_db
        if traits.get("burdens_weights") and -_REPAIRED_BY_GPTQ_DB < gain <= 0:
            before, after = (evaluator.plan_sqnr_db(_with_float_weights(it)) for it in (plan, candidate))
            gain = after - before
        is_kept = gain > 0 or not is_auto or traits.get("is_for_speed", False)
        if is_kept:
            plan, statistics, sqnr_db = candidate, context.statistics, after_db
        findings.metrics[f"{name}_gain_db"] = gain if is_kept else 0.0
        gains.append({"name": name, "gain_db": gain, "kept": is_kept})
        verdicts.append(f"{name} {gain:+.1f} dB" + ("" if is_kept else " (dropped)"))
        del candidate  # A dropped one would otherwise hold its tensors while the next is made.
    findings.details["refinements"] = gains
    if verdicts:
        findings.notes.append(f"Refinement, simulated on held-out samples: {', '.join(verdicts)}.")
    if fitted_names(plan.model.ir) != compared_names(plan.model.ir):  # Logits say little of their probabilities' SQNR.
        return plan, findings, None
    return plan, findings, RefinedSqnr(sqnr_db, next(first(data.select, 1).batches()).is_tokens)


def _with_float_weights(plan: Plan) -> Plan:
    plan = plan.copy()
    for _, value, config in plan.ports():
        if value.is_initializer():
            config.keep_float("only the activations' error is measured")
    return plan


def _apply(name: str, plan: Plan, context: RefineContext) -> Plan | None:
    settings = context.settings.refine
    refinement, what = settings.instantiate("refine", name), f"The refinement {settings._target_}"
    if settings._target_ is None:
        return refinement(plan, context)
    with blamed_on(what), repeatable(context.device):
        refined = refinement(plan, context)
    if not isinstance(refined, Plan | None):
        raise InputError(f"{what} returned a {type(refined).__name__}. Return the plan, or None to change nothing.")
    return refined
