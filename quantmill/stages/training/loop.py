"""The training loop of one unit. Judged on held-out samples, it never leaves the unit worse than it was."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from quantmill.progress import track
from quantmill.stages.rng import seed_rng
from quantmill.stages.training.checkpoint import Checkpoint
from quantmill.stages.training.feed import prefetched
from quantmill.stages.training.optimizer import DelegateOptimizer
from quantmill.stages.training.schedule import pace
from quantmill.stages.training.unit import Unit

TrainingStep = Callable[[int, dict[str, float]], None]
Watch = Callable[[], dict[str, float]]

CHECKS = 5
_STEPS_BETWEEN_READS = 10  # Reading a loss makes the host wait for the device.
_SECONDS_BETWEEN_SAVES = 30.0


def descend(unit: Unit, on_step: TrainingStep, run_with_hook: Watch, file: Path | None) -> None:
    """Train, and leave the best state or else the start. `run_with_hook` gives further figures for each check."""
    improved = False
    try:
        with unit.installed() as optimizer:
            at = Checkpoint.load(file) if file else None
            if at is None:
                start = unit.judged()
                at = Checkpoint(start, start, history=[(0, {unit.score_name: start})], best=optimizer.snapshot())
            elif at.current:
                optimizer.restore(at.current, at.moments)
            for entry in at.history:
                on_step(*entry)
            _Descent(unit, optimizer, at, on_step, run_with_hook, file).finish()
            optimizer.restore(at.best)
            improved = at.best_db > at.start_db
    finally:
        unit.conclude(keep=improved)


class _Descent:
    def __init__(
        self,
        unit: Unit,
        optimizer: DelegateOptimizer,
        at: Checkpoint,
        on_step: TrainingStep,
        run_with_hook: Watch,
        file: Path | None,
    ) -> None:
        self._unit, self._optimizer, self._at = unit, optimizer, at
        self._on_step, self._watch, self._file = on_step, run_with_hook, file
        self._saved = time.monotonic()

    def finish(self) -> None:
        unit, at, steps = self._unit, self._at, self._unit.steps
        remaining, device = range(at.step, steps), unit.executor.device
        feeds = prefetched(lambda step: unit.read(step).pinned_for(device), remaining, device)
        checks = {math.ceil(steps * check / CHECKS) for check in range(1, CHECKS + 1)}
        losses = []
        for step, feed in zip(remaining, track(feeds, f"Training {unit.title}", len(remaining)), strict=True):
            seed_rng(device, unit.seed * steps + step)
            losses.append(unit.step(self._optimizer, feed, step, at.caution * pace(step, steps)))
            if len(losses) == _STEPS_BETWEEN_READS or step + 1 in checks:
                self._take_stock(torch.stack(losses).tolist(), step + 1 in checks)
                losses = []

    def _take_stock(self, losses: list[float], is_check: bool) -> None:
        unit, at = self._unit, self._at
        figures = [{unit.loss_name: loss} if math.isfinite(loss) else {} for loss in losses]
        if not all(figures):
            self._optimizer.restore(at.best)
            at.caution /= 2
        if is_check:
            sqnr_db = unit.judged()
            figures[-1] |= {unit.score_name: sqnr_db, **self._watch()}
            if sqnr_db > at.best_db:
                at.best_db, at.best = sqnr_db, self._optimizer.snapshot()
        entries = list(enumerate(figures, start=at.step + 1))
        at.history += entries
        at.step += len(losses)
        self._save()
        for entry in entries:
            self._on_step(*entry)

    def _save(self) -> None:
        if self._file is None:
            return
        if self._at.step == self._unit.steps:
            replace(self._at, current={}, moments={}).save(self._file)
        elif time.monotonic() - self._saved >= _SECONDS_BETWEEN_SAVES:
            replace(self._at, current=self._optimizer.snapshot(), moments=self._optimizer.moments).save(self._file)
            self._saved = time.monotonic()
