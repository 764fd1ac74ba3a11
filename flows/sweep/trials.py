"""Running one trial of a sweep, in the command's process or in one of the launcher's."""

import dataclasses
import functools
import json
import logging
import os
import threading
import time
import traceback
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from omegaconf import DictConfig

from quantmill.errors import InputError, suggest
from quantmill.flows.cli import terminal
from quantmill.flows.config.composition import to_settings
from quantmill.flows.server.api import drain
from quantmill.flows.sweep.ranking import Objective, objective_values
from quantmill.flows.sweep.sweeper import trial_named
from quantmill.result import Result
from quantmill.settings import Settings
from quantmill.tasks.faults import ServiceError, describe, explaining_faults
from quantmill.tasks.gc_freeze import importing

logger = logging.getLogger("quantmill")


@dataclass
class Outcome:
    name: str
    code: int  # As the exit code of a single run.
    result: Result | None = None
    error: str | None = None


@dataclass
class TrialRunner:
    """Outcomes go through files, because Hydra's Optuna sweeper hands none back."""

    sweep: str  # The MLflow run.
    folder: Path
    objectives: list[Objective]
    pool: str | None
    count: int | None
    submitted: dict[str, str] = field(default_factory=dict)  # Flow runs on the pool, by trial.
    process: int = field(default_factory=os.getpid)

    def __call__(self, number: int, name: str, config: DictConfig) -> list[float] | None:
        with ExitStack() as stack:
            if os.getpid() != self.process:
                _end_with(self.process)
                stack.enter_context(terminal.showing_log(f"[{number + 1}] "))
                stack.callback(drain)
            terminal.show_heading(f"Trial {number + 1}{f' of {self.count}' if self.count else ''}: {name}")
            outcome = self._attempt(name, config)
            known = outcome.result.metrics if outcome.result else {}
            for metric in (objective.metric for objective in self.objectives):
                if known and metric not in known:  # Said now, since a search may go on for hours.
                    logger.warning("A trial has no metric %s, and cannot be ranked. %s", metric, suggest(metric, known))
        plain = vars(outcome) | {"result": outcome.result and outcome.result.to_dict()}
        (self.folder / f"{number:09}.json").write_text(json.dumps(plain), encoding="utf-8")
        return objective_values(outcome.result, self.objectives) if outcome.result else None

    def outcomes(self) -> list[Outcome]:
        found = [json.loads(file.read_text(encoding="utf-8")) for file in sorted(self.folder.glob("*.json"))]
        return [Outcome(**plain | {"result": plain["result"] and Result.from_dict(plain["result"])}) for plain in found]

    def placed(self, settings: Settings) -> Settings:
        """Put on the sweep's pool every stage that has no place of its own."""
        unplaced = [stage for stage, pool in vars(settings.placement).items() if pool is None]
        changes = dict.fromkeys(unplaced, self.pool)
        return dataclasses.replace(settings, placement=dataclasses.replace(settings.placement, **changes))

    def by(self, name: str) -> str:
        return f"{self.sweep}/{name}"

    def _attempt(self, name: str, config: DictConfig) -> Outcome:
        with importing():
            from quantmill.flows.quantize import quantize
            from quantmill.pipeline.gates import GateError

        trial = {"name": name, "sweep": self.sweep, "by": self.by(name), "submitted": self.submitted.get(name)}
        try:
            settings = self.placed(trial_named(name, to_settings(config)).settings)
            with explaining_faults():
                return Outcome(name, 0, quantize(dataclasses.asdict(settings), trial=trial))
        except GateError as miss:
            return Outcome(name, 3, miss.result, str(miss))
        except Exception as error:
            if not isinstance(error, InputError | ServiceError):
                traceback.print_exc()
            return Outcome(name, 2 if isinstance(error, InputError) else 1, error=describe(error))


@functools.cache
def _end_with(parent: int) -> None:
    """joblib's processes would outlive a command that is killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    if os.getppid() == parent:
        threading.Thread(target=watch, daemon=True).start()
