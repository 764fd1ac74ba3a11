"""The search stage: late overrides first, and then the search for the gates or the default fallback."""

import torch

from quantmill.data import Split
from quantmill.findings import Findings
from quantmill.graph import SourceModel
from quantmill.quantization import Plan
from quantmill.settings import Override, Settings, changed
from quantmill.stages.refine import RefinedSqnr
from quantmill.stages.search.fallback import fall_back
from quantmill.stages.search.gate_search import meet_gates
from quantmill.stages.search.outcome import Outcome
from quantmill.stages.search.replanner import Replanner

_CLEAR_OF_FLOOR_DB = 4.0  # What refinement measured on fewer samples is trusted this far above the floor.
_CLEAR_ON_TEXT_DB = 14.0  # It may be text that the model was trained on.


@torch.no_grad()
def search(plan: Plan, settings: Settings, source: SourceModel, data: Split, device: torch.device | str) -> Outcome:
    """Find the overrides that meet the gates. It never reads `data.verify`."""
    return meet_gates(Replanner(plan, settings, data, device), settings, source, data, device)


@torch.no_grad()
def replan(
    plan: Plan, refined: RefinedSqnr | None, settings: Settings, data: Split, device: torch.device | str
) -> Outcome:
    """Apply the late overrides, and then the default fallback."""
    replanner = Replanner(plan, settings, data, device)
    if _may_fall_back(settings, refined):
        return fall_back(replanner, settings, data, device)
    return Outcome(replanner.with_overrides(), Findings())


def needs_replanning(settings: Settings, refined: RefinedSqnr | None) -> bool:
    return any(override.late for override in settings.overrides) or _may_fall_back(settings, refined)


def with_found_overrides(settings: Settings, found: list[Override]) -> Settings:
    """Return settings that give the searched plan again with no search, whose timings would differ."""
    replay = changed(settings, search__method="none", search__floor_db=None, overrides=[*settings.overrides, *found])
    # Where the search changed nothing, it had still kept reconstruction out.
    return changed(replay, refine__reconstruct=False) if replay.tries_reconstruction else replay


def _may_fall_back(settings: Settings, refined: RefinedSqnr | None) -> bool:
    if not settings.allows_fallback or refined is None:
        return settings.allows_fallback
    clearance = _CLEAR_ON_TEXT_DB if refined.on_tokens else _CLEAR_OF_FLOOR_DB
    return refined.sqnr_db < (settings.search.floor_db or 0) + clearance
