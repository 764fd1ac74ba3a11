"""The search stage: late overrides first, and then the search for the gates or the default fallback."""

import dataclasses

import torch

from quantmill.data import Split
from quantmill.graph import SourceModel
from quantmill.quantization import Plan
from quantmill.settings import Override, Precision, Settings
from quantmill.stages.findings import Findings
from quantmill.stages.search.fallback import fall_back
from quantmill.stages.search.meeting import meet_gates
from quantmill.stages.search.replanning import Replanner

_CLEAR_OF_FLOOR_DB = 4.0  # What refinement measured on fewer samples is trusted this far above the floor.
_CLEAR_ON_TEXT_DB = 14.0  # It may be text that the model was trained on.


def has_work(settings: Settings, refinement: Findings) -> bool:
    is_asked_for = settings.search.method == "auto" or any(override.late for override in settings.overrides)
    return is_asked_for or may_fall_back(settings, refinement)


@torch.no_grad()
def search(
    plan: Plan,
    refinement: Findings,
    settings: Settings,
    source: SourceModel,
    data: Split,
    device: torch.device | str = "cpu",
) -> tuple[Plan, Findings]:
    """Return a plan for the same model. It never reads `data.verify`."""
    replanner = Replanner(plan, settings, data, device)
    if settings.search.method == "auto":
        outcome = meet_gates(replanner, settings, source, data, device)
    elif may_fall_back(settings, refinement):
        outcome = fall_back(replanner, settings, data, device)
    else:
        return replanner.with_overrides(), Findings()
    return outcome.plan, outcome.findings


def frozen(settings: Settings, findings: Findings) -> Settings:
    """Return settings that give the searched plan again with no search, whose timings would differ."""
    if settings.search.method != "auto":
        return settings
    found = [Override(**entry) for entry in findings.details["search"]["overrides"]]
    done = dataclasses.replace(settings.search, method="none", floor_db=None)  # No fallback on top of its plan.
    replay = dataclasses.replace(settings, search=done, overrides=[*settings.overrides, *found])
    if replay.tries_reconstruction:  # The search changed nothing, but it had kept that step out.
        replay.refine = dataclasses.replace(settings.refine, reconstruct=False)
    return replay


def may_fall_back(settings: Settings, refinement: Findings) -> bool:
    floor_db, precision = settings.search.floor_db, Precision.parse(settings.precision)
    judges_nothing = settings.refine.method == settings.verify.method == "none"
    if floor_db is None or judges_nothing:
        return False
    clearance = _CLEAR_ON_TEXT_DB if refinement.details.get("refined_on_tokens") else _CLEAR_OF_FLOOR_DB
    is_clear = refinement.details.get("refined_sqnr_db", floor_db) >= floor_db + clearance
    return precision.weight_bits == 8 and (precision.activation_bits or 8) >= 8 and not is_clear
