"""Running one trial of a sweep, in the command's process or in one of the launcher's."""

import dataclasses
import functools
import logging
import os
import threading
import time
import traceback
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from quantmill.errors import InputError, suggest
from quantmill.flows.cli import terminal
from quantmill.flows.server.api import drain
from quantmill.flows.sweep.plan import Trial
from quantmill.flows.sweep.ranking import Objective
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
    """The task function of a launcher. It runs the settings that the command has checked, whatever the host."""

    sweep: str  # The MLflow run.
    parent: dict[str, Any]  # The context of the Prefect flow run.
    objectives: list[Objective]
    pool: str | None
    count: int | None
    jobs: dict[int, tuple[int, Trial]] = field(default_factory=dict)  # A search's trial numbers may have gaps.
    submitted: dict[str, str] = field(default_factory=dict)  # Flow runs on the pool, by trial.
    process: int = field(default_factory=os.getpid)

    @property
    def flow_run(self) -> UUID:
        return self.parent["flow_run"]["id"]

    def __call__(self, _: DictConfig) -> Outcome:
        from quantmill.flows.sweep.flow import is_in_sweeps_process, under_sweep

        number, trial = self.jobs[HydraConfig.get().job.num]
        if is_in_sweeps_process():
            return self._run(number, trial)
        _end_with(self.process)
        try:
            with terminal.showing_log(f"[{number + 1}] "), under_sweep(self.parent):
                return self._run(number, trial)
        except KeyboardInterrupt:
            return Outcome(trial.name, 1, error="The trial was stopped.")
        finally:
            drain()

    def placed(self, settings: Settings) -> Settings:
        """Put on the sweep's pool every stage that has no place of its own."""
        unplaced = [stage for stage, pool in vars(settings.placement).items() if pool is None]
        changes = dict.fromkeys(unplaced, self.pool)
        return dataclasses.replace(settings, placement=dataclasses.replace(settings.placement, **changes))

    def by(self, name: str) -> str:
        return f"{self.sweep}/{name}"

    def _run(self, number: int, trial: Trial) -> Outcome:
        terminal.show_heading(f"Trial {number + 1}{f' of {self.count}' if self.count else ''}: {trial.name}")
        outcome = self._attempt(trial.name, trial.settings)
        known = outcome.result.metrics if outcome.result else {}
        for metric in (objective.metric for objective in self.objectives):
            if known and metric not in known:  # Said now, since a search may go on for hours.
                logger.warning("A trial has no metric %s, and cannot be ranked. %s", metric, suggest(metric, known))
        return outcome

    def _attempt(self, name: str, settings: Settings) -> Outcome:
        with importing():
            from quantmill.flows.quantize import quantize
            from quantmill.pipeline.gates import GateError

        trial = {"name": name, "sweep": self.sweep, "by": self.by(name), "submitted": self.submitted.get(name)}
        try:
            with explaining_faults():
                return Outcome(name, 0, quantize(dataclasses.asdict(self.placed(settings)), trial=trial))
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
