"""Turns a time budget into a number of steps, once, so that the training itself never depends on the clock."""

import logging
import time
from dataclasses import replace

import torch

from quantmill.data import Samples, first
from quantmill.executor import TorchExecutor
from quantmill.quantization import Plan
from quantmill.settings import EvalSettings, TrainSettings
from quantmill.stages.rng import forked_rng
from quantmill.stages.training.blockwise import BLOCK_SAMPLES
from quantmill.stages.training.loop import VALIDATIONS
from quantmill.stages.training.schedule import epoch_steps, scopes_for, steps_for
from quantmill.stages.training.stage import units_of
from quantmill.stages.training.start_ranges import RANGE_SAMPLES
from quantmill.stages.training.validation import VALIDATION_SAMPLES, Validator

_STEPS_TO_TIME = 3
_WARM_UP_STEPS = 2  # The first compiles the kernels, and the second is lowered.
_MIN_STEP_SECONDS = 1e-6  # Seconds, where nothing trains.
_SHARE_TO_FILL = 0.9  # The rest is for checkpoints, and for a machine that slows down.

_log = logging.getLogger("quantmill")


def fit_to_budget(
    plan: Plan, fit: Samples, select: Samples, settings: TrainSettings, device: torch.device | str = "cpu"
) -> TrainSettings:
    """Return `settings` with no `max_minutes`, and with no more steps than fit into them."""
    if settings.max_minutes is None:
        return settings
    began = time.monotonic()
    fit = fit.with_batch_size(min(settings.batch_size, len(fit)))
    with forked_rng(torch.device(device)):
        per_step, per_sample = _timed(plan, first(fit, fit.batch_size), settings, device)
    # One step of every block costs about as much as one of the whole model.
    held_out, scopes = min(len(select), VALIDATION_SAMPLES), scopes_for(plan, settings)
    held_out += 0 if settings.selects_by == "sqnr" else len(select)
    forward_samples = RANGE_SAMPLES + held_out * (3 + (VALIDATIONS + 2) * len(scopes))
    forward_samples += 2 * (min(len(fit), BLOCK_SAMPLES) + held_out) if "blocks" in scopes else 0
    left = _SHARE_TO_FILL * 60 * settings.max_minutes - (time.monotonic() - began) - forward_samples * per_sample
    steps = int(left / (per_step * len(scopes)))
    if steps < 1:
        _log.warning(
            "train.max_minutes=%g is too short for this model, so it trains for one step. Give %d or more.",
            settings.max_minutes,
            settings.max_minutes - 2 * left / 60 + 1,
        )
    wanted = epoch_steps(fit, replace(settings, processes=1)) or steps_for(plan, settings, fit)
    return replace(settings, steps=max(1, min(steps, wanted)), epochs=None, max_minutes=None)


def _timed(plan: Plan, batch: Samples, settings: TrainSettings, device: torch.device | str) -> tuple[float, float]:
    """Return the seconds to step every unit, and to validate one sample. Blocks are for what may not fit whole."""
    scope, executor = scopes_for(plan, settings)[-1], TorchExecutor(plan.copy(), device)
    stepping = validating = 0.0
    settings = replace(settings, select="sqnr", processes=1)
    validator = Validator(executor, batch, settings, EvalSettings())
    for unit in units_of(scope, executor, batch, batch, validator, settings, seed=0):
        with unit.installed() as optimizer:
            marks = []
            for step in range(_WARM_UP_STEPS + _STEPS_TO_TIME):
                unit.step(optimizer, unit.read(step), step, lr_factor=0.0).item()
                marks.append(time.monotonic())
            unit.validate()
        stepping, validating = (
            stepping + marks[-1] - marks[-1 - _STEPS_TO_TIME],
            validating + time.monotonic() - marks[-1],
        )
        unit.conclude(keep=False)
    return max(stepping / _STEPS_TO_TIME, _MIN_STEP_SECONDS), validating / len(batch)
