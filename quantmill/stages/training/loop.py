"""The training loop of one unit. It keeps the state with the best validation metrics, which may be the start."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from quantmill.progress import track
from quantmill.stages.rng import seed_rng
from quantmill.stages.training.checkpoint import Checkpoint
from quantmill.stages.training.feed import prefetched
from quantmill.stages.training.optimizer import DelegateOptimizer
from quantmill.stages.training.schedule import lr_schedule
from quantmill.stages.training.unit import Unit

TrainingStep = Callable[[int, dict[str, float]], None]
ExtraMetrics = Callable[[], dict[str, float]]

VALIDATIONS = 5
_STEPS_BETWEEN_READS = 10  # Reading a loss makes the host wait for the device.
_SECONDS_BETWEEN_SAVES = 30.0


def train_unit(unit: Unit, on_step: TrainingStep, extra_metrics: ExtraMetrics, file: Path | None) -> None:
    """`extra_metrics` are logged with each validation, and `file` holds the checkpoint."""
    improved = False
    try:
        with unit.installed() as optimizer:
            state = Checkpoint.load(file) if file else None
            if state is None:
                merit = unit.merit(start := unit.validate())
                state = Checkpoint(merit, merit, history=[(0, start)], best=optimizer.snapshot())
            elif state.current:
                optimizer.restore(state.current, state.moments)
            for entry in state.history:
                on_step(*entry)
            _Loop(unit, optimizer, state, on_step, extra_metrics, file).finish()
            optimizer.restore(state.best)
            improved = state.best_merit > state.start_merit
    finally:
        unit.conclude(keep=improved)


@dataclass
class _Loop:
    unit: Unit
    optimizer: DelegateOptimizer
    state: Checkpoint
    on_step: TrainingStep
    extra_metrics: ExtraMetrics
    file: Path | None
    saved_at: float = field(default_factory=time.monotonic)

    def finish(self) -> None:
        unit, state, steps = self.unit, self.state, self.unit.steps
        remaining, device = range(state.step, steps), unit.executor.device
        feeds = prefetched(lambda step: unit.read(step).pinned_for(device), remaining, device)
        validation_steps = {math.ceil(steps * index / VALIDATIONS) for index in range(1, VALIDATIONS + 1)}
        losses: list[torch.Tensor] = []
        for step, feed in zip(remaining, track(feeds, f"Training {unit.title}", len(remaining)), strict=True):
            if not losses:  # Only here can a checkpoint resume.
                seed_rng(device, unit.seed * steps + step)
            losses.append(unit.step(self.optimizer, feed, step, state.backoff * lr_schedule(step, steps)))
            if len(losses) == _STEPS_BETWEEN_READS or step + 1 in validation_steps:
                self._record(torch.stack(losses).tolist(), step + 1 in validation_steps)
                losses = []

    def _record(self, losses: list[float], validates: bool) -> None:
        unit, state = self.unit, self.state
        metrics = [{unit.loss_name: loss} if math.isfinite(loss) else {} for loss in losses]
        if not all(metrics):
            self.optimizer.restore(state.best)
            state.backoff /= 2
        if validates:
            merit = unit.merit(measured := unit.validate())
            metrics[-1] |= measured | self.extra_metrics()
            if merit > state.best_merit:
                state.best_merit, state.best = merit, self.optimizer.snapshot()
        entries = list(enumerate(metrics, start=state.step + 1))
        state.history += entries
        state.step += len(losses)
        self._save()
        for entry in entries:
            self.on_step(*entry)

    def _save(self) -> None:
        if self.file is None:
            return
        if self.state.step == self.unit.steps:
            replace(self.state, current={}, moments={}).save(self.file)
        elif time.monotonic() - self.saved_at >= _SECONDS_BETWEEN_SAVES:
            replace(self.state, current=self.optimizer.snapshot(), moments=self.optimizer.moments).save(self.file)
            self.saved_at = time.monotonic()
