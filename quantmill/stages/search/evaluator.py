"""A candidate plan exported, and measured in its runtime as the gates will measure it."""

import functools
import gc
import math
import tempfile
from pathlib import Path

from quantmill.data import Split, first
from quantmill.graph import SourceModel
from quantmill.graph.analysis.compared_tensors import compared_names
from quantmill.metrics.selection import find_task, make_judge, make_scorer
from quantmill.metrics.task import TaskScorer
from quantmill.ort_session import Runner
from quantmill.settings import GateSettings, Settings
from quantmill.stages.export import MODEL_FILE, export
from quantmill.stages.search.held_out import Accuracy, HeldOut, spare_db_of_task, unseen
from quantmill.stages.search.space import START, Choice, Space
from quantmill.stages.search.spliced_text import spliced
from quantmill.stages.search.trials import Trial
from quantmill.stages.verify import measure_latency, measure_size
from quantmill.stages.verify.runners import exported_runners, float_runner

SPEED_MARGIN = 1.025
_MIN_SAMPLES, _SAMPLES, _SAMPLES_TO_SCORE = 64, 128, 512
_STEP_DB, _LONGEST_STEP_DB = 3.0, 12.0
_MIN_DROP = 0.25
_WORTH_COLLECTING = 5e6  # Bytes.


class FileEvaluator:
    def __init__(
        self, space: Space, settings: Settings, source: SourceModel, data: Split, as_served: bool, by_default: bool
    ) -> None:
        """With `as_served`, outputs that follow a selection count with the file's own selection too.

        `by_default` says that the gate is not the user's.
        """
        self._space, self._settings, self._source, self._calibration = space, settings, source, data.calibration
        gate, model = settings.gate, space.plans[START].model
        self.minds_speed = (
            settings.search.objective == "speed" or gate.min_speedup is not None or not gate.is_on_accuracy
        )
        # A score needs many samples, and calibration never read the labels of its own.
        task = find_task(settings.eval, data.select, source.interface)
        self.allowed_disagreement = _allowed_disagreement(task, gate, data, settings, by_default)
        scores = gate.max_drop is not None
        self.samples = (
            unseen(data, _SAMPLES_TO_SCORE, _SAMPLES_TO_SCORE) if scores else unseen(data, _SAMPLES, _MIN_SAMPLES)
        )
        scorer = functools.partial(make_judge, settings.eval, self.samples, source.interface)
        run_float = float_runner(model, source)
        names = compared_names(model.ir)
        self.held_out = HeldOut(self.samples, names, run_float, scorer if scores else lambda: None, model.ir, as_served)
        guards_sqnr = gate.min_sqnr_db is not None and settings.search.margin_db is None
        self.spliced = spliced(first(self.samples, _SAMPLES)) if guards_sqnr else None
        self._novel = (
            None
            if self.spliced is None
            else HeldOut(self.spliced, names, run_float, model=model.ir, as_served=as_served)
        )

    def measure(self, choice: Choice) -> Trial:
        settings, gate = self._settings, self._settings.gate
        plan = self._space.replanner.with_overrides(self._space.overrides(choice))
        with tempfile.TemporaryDirectory(prefix="quantmill-", ignore_cleanup_errors=True) as folder:
            file = Path(folder, MODEL_FILE)
            export(plan, settings.target, file.parent, settings.export, self._calibration)
            if file.stat().st_size > _WORTH_COLLECTING:
                gc.collect()  # Graphs are cyclic, so each candidate's would otherwise stay in memory.
            accuracy = self._evaluate(*exported_runners(plan.model, settings.target, file, self.samples))
            figures = measure_size(plan, self._source, file).metrics
            if self.minds_speed:
                threads = settings.verify.threads
                figures |= measure_latency(self._source, file, self.samples, threads, settings.target).metrics
        size_mb, speedup = figures["size_mb"], figures.get("speedup")
        shares = [size_mb / (gate.max_size_mb or math.inf), SPEED_MARGIN * (gate.min_speedup or 0) / (speedup or 1)]
        excess = max(max(shares) - 1, 0)
        spare_db = _spare_db(gate, accuracy, self.allowed_disagreement)
        return Trial(choice, accuracy, spare_db, size_mb, figures.get("latency_ms"), speedup, excess)

    def _evaluate(self, run: Runner, run_served: Runner | None) -> Accuracy:
        accuracy, margin_db = self.held_out.evaluate(run, run_served), self._settings.search.margin_db
        if margin_db is not None:
            return accuracy._replace(safe_sqnr_db=accuracy.sqnr_db - margin_db)
        if self._novel is not None:
            return accuracy._replace(
                safe_sqnr_db=min(accuracy.safe_sqnr_db, self._novel.evaluate(run, run_served).sure_sqnr_db)
            )
        return accuracy


def _allowed_disagreement(
    task: TaskScorer | None, gate: GateSettings, data: Split, settings: Settings, by_default: bool
) -> float | None:
    """Where the gate is on a score and the search has no labels, agreement stands in for that score."""
    if task is None or task.is_labelled or gate.max_drop is None:
        return None
    is_on_score = by_default or make_scorer(settings.eval, data.verify, data.verify.interface) is not None
    return gate.max_drop * task.tolerance if is_on_score else None


def _spare_db(gate: GateSettings, accuracy: Accuracy, allowed_disagreement: float | None) -> float | None:
    spare = [] if gate.min_sqnr_db is None else [accuracy.safe_sqnr_db - gate.min_sqnr_db]
    if allowed_disagreement is not None:
        spare.append(spare_db_of_task(accuracy, allowed_disagreement))
    elif gate.max_drop is not None and accuracy.sure_drop is not None:
        # A score says little more than which way to go.
        too_much_db = 10 * math.log10(max(accuracy.sure_drop / max(gate.max_drop, _MIN_DROP), 1))
        is_met = accuracy.sure_drop <= gate.max_drop
        spare.append(_STEP_DB if is_met else -min(max(too_much_db, _STEP_DB), _LONGEST_STEP_DB))
    return min(spare, default=None)
