"""Trains in each scope in turn, and keeps a scope's result only if it validates better."""

from collections.abc import Iterable
from pathlib import Path

import torch

from quantmill.data import Samples
from quantmill.executor import TorchExecutor
from quantmill.quantization import Plan
from quantmill.settings import EvalSettings, TrainSettings
from quantmill.stages.biases import make_room_for_biases
from quantmill.stages.rng import seeded_rng
from quantmill.stages.training.blockwise import block_units
from quantmill.stages.training.loop import TrainingStep, train_unit
from quantmill.stages.training.parallel.leader import DataParallel
from quantmill.stages.training.scale_drift import ScaleDrift
from quantmill.stages.training.schedule import scopes_for
from quantmill.stages.training.start_ranges import with_mse_ranges
from quantmill.stages.training.unit import Unit
from quantmill.stages.training.validation import Validator
from quantmill.stages.training.whole_model import WholeModel


def train(
    plan: Plan,
    fit: Samples,
    select: Samples,
    settings: TrainSettings,
    seed: int = 0,
    device: torch.device | str = "cpu",
    on_step: TrainingStep = lambda step, metrics: None,
    checkpoints: Path | None = None,
    evaluation: EvalSettings | None = None,
) -> Plan:
    """Return a trained copy of a calibrated plan. `on_step` gets the loss, and at times the validation metrics.

    `checkpoints` is a folder for this very call alone. Called again with it, training resumes. `evaluation` is for
    `train.select=score`.
    """
    fit = fit.with_batch_size(min(settings.batch_size, len(fit)))
    with seeded_rng(torch.device(device), seed):  # A model's random ops also draw between the steps.
        validator = Validator(TorchExecutor(plan, device), select, settings, evaluation or EvalSettings())
        best, start, done = plan.copy(), validator.measure(TorchExecutor(plan, device)), 0
        best_metrics = start
        if (reset := with_mse_ranges(plan, fit, settings, device)) is not None:
            metrics = validator.measure(TorchExecutor(reset, device))
            if validator.merit(metrics) > validator.merit(start):
                best, best_metrics = reset, metrics
        for scope in scopes_for(plan, settings):
            executor = TorchExecutor(best.copy(), device)
            drift = ScaleDrift(executor.plan)
            for unit in units_of(scope, executor, fit, select, validator, settings, seed):
                file = checkpoints / f"from-step-{done}.safetensors" if checkpoints else None
                train_unit(unit, _after(done, on_step), drift.metrics, file)
                done += unit.steps
            make_room_for_biases(executor.plan)
            metrics = validator.measure(executor)
            if scope == "blocks":
                on_step(done, metrics)
            if validator.merit(metrics) > validator.merit(best_metrics):
                best, best_metrics = executor.plan, metrics
    on_step(done, validator.gains(start, best_metrics))
    return best


def units_of(
    scope: str,
    executor: TorchExecutor,
    fit: Samples,
    select: Samples,
    validator: Validator,
    settings: TrainSettings,
    seed: int,
) -> Iterable[Unit]:
    if scope == "blocks":
        return block_units(executor, fit, select, settings, seed)
    return [(WholeModel if settings.processes == 1 else DataParallel)(executor, fit, validator, settings, seed)]


def _after(done: int, on_step: TrainingStep) -> TrainingStep:
    return lambda step, metrics: on_step(done + step, metrics)
