"""Trains in each scope in turn, and keeps a scope's result only if it is better on held-out samples."""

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
from quantmill.stages.training.loop import TrainingStep, descend
from quantmill.stages.training.movement import Movement
from quantmill.stages.training.schedule import scopes_for
from quantmill.stages.training.unit import Unit
from quantmill.stages.training.whole_model import WholeModel

SAMPLES_TO_JUDGE_ON = 64


def train(
    plan: Plan,
    fit: Samples,
    select: Samples,
    settings: TrainSettings,
    seed: int = 0,
    device: torch.device | str = "cpu",
    on_step: TrainingStep = lambda step, figures: None,
    checkpoints: Path | None = None,
) -> Plan:
    """Return a trained copy of a calibrated plan. `on_step` gets the loss, and at times the held-out SQNR.

    `checkpoints` is a folder for this very call alone. Called again with it, training goes on where it stopped.
    """
    fit, select = fit.with_batch_size(min(settings.batch_size, len(fit))), first(select, SAMPLES_TO_JUDGE_ON)
    judge = Evaluator(TorchExecutor(plan, device), select, SAMPLES_TO_JUDGE_ON)
    best, start_db = plan.copy(), judge.sqnr_db(TorchExecutor(plan, device))
    best_db, done = start_db, 0
    for scope in scopes_for(plan, settings):
        executor = TorchExecutor(best.copy(), device)
        movement = Movement(executor.plan)
        for unit in units_of(scope, executor, fit, select, judge, settings, seed):
            file = checkpoints / f"from-step-{done}.safetensors" if checkpoints else None
            descend(unit, _after(done, on_step), movement.figures, file)
            done += unit.steps
        make_room_for_biases(executor.plan)
        sqnr_db = judge.sqnr_db(executor)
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
    judge: Evaluator,
    settings: TrainSettings,
    seed: int,
) -> Iterable[Unit]:
    if scope == "blocks":
        return block_units(executor, fit, select, settings, seed)
    return [WholeModel(executor, fit, judge, settings, seed)]


def _after(done: int, on_step: TrainingStep) -> TrainingStep:
    return lambda step, figures: on_step(done + step, figures)
