"""Trains in each scope in turn, and keeps a scope's result only if its validation SQNR is higher."""

from collections.abc import Iterable
from pathlib import Path

import torch

from quantmill.data import Samples, first
from quantmill.executor import TorchExecutor
from quantmill.quantization import Plan
from quantmill.settings import TrainSettings
from quantmill.stages.biases import make_room_for_biases
from quantmill.stages.sqnr import Evaluator
from quantmill.stages.training.blockwise import block_units
from quantmill.stages.training.loop import TrainingStep, train_unit
from quantmill.stages.training.scale_drift import ScaleDrift
from quantmill.stages.training.schedule import scopes_for
from quantmill.stages.training.unit import Unit
from quantmill.stages.training.whole_model import WholeModel

VALIDATION_SAMPLES = 64


def train(
    plan: Plan,
    fit: Samples,
    select: Samples,
    settings: TrainSettings,
    seed: int = 0,
    device: torch.device | str = "cpu",
    on_step: TrainingStep = lambda step, metrics: None,
    checkpoints: Path | None = None,
) -> Plan:
    """Return a trained copy of a calibrated plan. `on_step` gets the loss, and at times the validation SQNR.

    `checkpoints` is a folder for this very call alone. Called again with it, training resumes.
    """
    fit, select = fit.with_batch_size(min(settings.batch_size, len(fit))), first(select, VALIDATION_SAMPLES)
    evaluator = Evaluator(TorchExecutor(plan, device), select, VALIDATION_SAMPLES)
    best, start_db = plan.copy(), evaluator.sqnr_db(TorchExecutor(plan, device))
    best_db, done = start_db, 0
    for scope in scopes_for(plan, settings):
        executor = TorchExecutor(best.copy(), device)
        drift = ScaleDrift(executor.plan)
        for unit in units_of(scope, executor, fit, select, evaluator, settings, seed):
            file = checkpoints / f"from-step-{done}.safetensors" if checkpoints else None
            train_unit(unit, _after(done, on_step), drift.metrics, file)
            done += unit.steps
        make_room_for_biases(executor.plan)
        sqnr_db = evaluator.sqnr_db(executor)
        if scope == "blocks":
            on_step(done, {WholeModel.score_name: sqnr_db})
        if sqnr_db > best_db:
            best, best_db = executor.plan, sqnr_db
    on_step(done, {"training_gain_db": best_db - start_db})
    return best


def units_of(
    scope: str,
    executor: TorchExecutor,
    fit: Samples,
    select: Samples,
    evaluator: Evaluator,
    settings: TrainSettings,
    seed: int,
) -> Iterable[Unit]:
    if scope == "blocks":
        return block_units(executor, fit, select, settings, seed)
    return [WholeModel(executor, fit, evaluator, settings, seed)]


def _after(done: int, on_step: TrainingStep) -> TrainingStep:
    return lambda step, metrics: on_step(done + step, metrics)
