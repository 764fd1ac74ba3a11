"""What a search hands on: its plan, and an account of it."""

import dataclasses
import math
from collections import defaultdict
from dataclasses import dataclass, field

from quantmill.findings import Findings, some_of
from quantmill.quantization import Plan
from quantmill.settings import Override
from quantmill.stages.search.space import Choice, Space
from quantmill.stages.search.trials import Trial

_NAMED = 12


@dataclass
class Outcome:
    plan: Plan
    findings: Findings
    overrides: list[Override] = field(default_factory=list)

    @classmethod
    def of(cls, space: Space, trials: list[Trial], chosen: Trial, kind: str, objective: str) -> "Outcome":
        overrides = space.overrides(chosen.choice)
        rows = [
            {
                "sqnr_db": trial.accuracy.sqnr_db,
                "drop": trial.accuracy.drop if math.isfinite(trial.accuracy.drop or 0) else None,
                "size_mb": trial.size_mb,
                "latency_ms": _latency_ms(trial, trials[0]),
                "changed": len(trial.choice.keys() & space.layers.keys()),
                "meets": trial.meets,
                "chosen": trial is chosen,
            }
            for trial in trials
        ]
        entries = [dataclasses.asdict(override) for override in overrides]
        details = {"search": {"kind": kind, "objective": objective, "trials": rows, "overrides": entries}}
        metrics = {"changed_layers": float(len(chosen.choice.keys() & space.layers.keys()))}
        return cls(space.replanner.with_overrides(overrides), Findings(metrics, details=details), overrides)


def _latency_ms(trial: Trial, start: Trial) -> float | None:
    """At the speed that the machine had for the first trial, since plans are chosen by their speed over float."""
    if not (trial.speedup and start.speedup and start.latency_ms):
        return None
    return start.latency_ms * start.speedup / trial.speedup


def changes(space: Space, choice: Choice) -> str:
    """Name the layers that left the run's precision; failing any, the other ops."""
    by_option = defaultdict(list)
    for name in [name for name in choice if name in space.layers] or choice:
        by_option[choice[name]].append(name)
    return "; ".join(f"{some_of(names, _NAMED)} to {option}" for option, names in by_option.items())
