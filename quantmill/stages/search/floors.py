"""What the default fallback must reach: `search.floor_db` or, where the task is known, an agreement."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from quantmill.data import Split
from quantmill.executor import TorchExecutor
from quantmill.graph.analysis.compared_tensors import compared_names
from quantmill.graph.analysis.selections import Selections, held_names
from quantmill.graph.nodes import name_of
from quantmill.metrics import Scorer
from quantmill.metrics.selection import find_task
from quantmill.metrics.task import TaskScorer
from quantmill.quantization import Plan
from quantmill.settings import Settings
from quantmill.settings.run import POOR_SQNR_DB
from quantmill.stages.rng import repeatable
from quantmill.stages.search.held_out import HeldOut, spare_db_of_task, unseen
from quantmill.stages.search.space import Choice
from quantmill.stages.search.spliced_text import spliced
from quantmill.stages.search.trials import Trial

_SAMPLES = 32


def deciding_task(settings: Settings, data: Split) -> TaskScorer | None:
    """A `search.floor_db` of the user's own wins."""
    is_default = settings.search.floor_db == POOR_SQNR_DB
    return find_task(settings.eval, data.select, data.select.interface) if is_default else None


class SqnrFloor:
    """Evaluated in simulation, so that the result is the same on every processor."""

    def __init__(self, plan: Plan, settings: Settings, data: Split, device: torch.device | str) -> None:
        self._floor_db, self._device, self._names = settings.search.floor_db or 0, device, compared_names(plan.model.ir)
        self.samples = spliced(samples := unseen(data, _SAMPLES)) or samples
        self._held_out = self._hold_out(plan, self._names)
        self.floor, self.measure = f"{self._floor_db:g} dB", "SQNR"
        self.remedy = f"gate.min_sqnr_db={self._floor_db:g}"

    def _hold_out(self, plan: Plan, names: list[str], scorer: Callable[[], Scorer | None] = lambda: None) -> HeldOut:
        in_float, wanted = TorchExecutor(plan.model, self._device), names + held_names(plan.model.ir)
        with repeatable(in_float.device):
            return HeldOut(self.samples, self._names, partial(self._run, in_float, wanted), scorer, plan.model.ir)

    def _run(self, executor: TorchExecutor, names: list[str], feed: Mapping[str, Any]) -> dict[str, Any]:
        return executor.run(feed, names)

    def __len__(self) -> int:
        return len(self._held_out)

    def trial(self, choice: Choice, plan: Plan) -> Trial:
        accuracy = self._held_out.evaluate(partial(self._run, TorchExecutor(plan, self._device), self._names))
        return Trial(choice, accuracy, accuracy.sure_sqnr_db - self._floor_db)

    def above_db(self, trial: Trial) -> float:
        """How far a plan is above the floor, with no margin."""
        return trial.accuracy.sqnr_db - self._floor_db

    def figure(self, trial: Trial) -> str:
        return f"{trial.accuracy.sqnr_db:.1f} dB"


class TaskFloor(SqnrFloor):
    def __init__(
        self, plan: Plan, settings: Settings, data: Split, device: torch.device | str, task: TaskScorer
    ) -> None:
        self._task, self._device, self._names = task, device, compared_names(plan.model.ir)
        self._outputs = [name_of(value) for value in plan.model.ir.graph.outputs]
        selections = Selections(plan.model.ir)
        self._selected = set(selections.held_names) - set(selections.noise_names)
        self.samples = unseen(data, task.samples_to_judge, task.samples_to_judge)
        scorer = partial(find_task, settings.eval, self.samples, self.samples.interface)
        self._held_out = self._hold_out(plan, self._names + self._outputs, scorer)
        self.floor, self.measure, self.remedy = (
            f"{100 - task.tolerance:g}",
            f"agreement by {task.agreement_by}",
            "gate.max_drop=1",
        )

    def _run(self, executor: TorchExecutor, names: list[str], feed: Mapping[str, Any]) -> dict[str, Any]:
        results = executor.run(feed, list(dict.fromkeys(names)))
        return {name: item.numpy(force=True) if torch.is_tensor(item) else item for name, item in results.items()}

    def trial(self, choice: Choice, plan: Plan) -> Trial:
        run = partial(self._run, TorchExecutor(plan, self._device))

        def run_served(feed: Mapping[str, Any]) -> dict[str, Any]:
            return run(self._outputs, {name: value for name, value in feed.items() if name not in self._selected})

        run_held = partial(run, self._names + self._outputs)
        accuracy = self._held_out.evaluate(run_held, run_served if self._selected else None)
        spare_db = spare_db_of_task(accuracy, self._task.tolerance)
        keeps_score = self._task.is_labelled and accuracy.sure_drop is not None and accuracy.sure_drop <= 1
        return Trial(choice, accuracy, max(spare_db, 0) if keeps_score else spare_db)

    def above_db(self, trial: Trial) -> float:
        return trial.spare_db or 0

    def figure(self, trial: Trial) -> str:
        return f"{100 - (trial.accuracy.disagreement or 0):.1f}"
