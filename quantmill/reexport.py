"""The settings under which the plan in `export.encodings` is exported and verified."""

import logging
from dataclasses import replace

from quantmill.quantization import Plan
from quantmill.settings import Settings
from quantmill.stages.verification.saturation import may_overflow

_log = logging.getLogger("quantmill")


def settings_for_plan(plan: Plan, settings: Settings) -> Settings:
    """A plan from before its target had a pair_limit keeps its full-range weights."""
    target, has_limit = settings.target, any(port.config.policy.pairs for port in plan.ports())
    if target.weights.pair_limit is None or has_limit or not any(map(may_overflow, plan.operations.values())):
        return settings
    _log.warning(
        "%s holds full-range weights, which can saturate on x86 without VNNI, and they are exported as they are. "
        "For a file that is right on every x86 processor, quantize again without export.encodings.",
        settings.export.encodings,
    )
    return replace(settings, target=replace(target, weights=replace(target.weights, pair_limit=None)))
