"""The scopes and steps that training takes, and the learning-rate schedule."""

import math

from quantmill.data import Samples
from quantmill.quantization import Plan
from quantmill.settings import TrainSettings

_STEPS = 500
_MORE_STEPS = 1000
_WARM_UP_SHARE = 0.03


def steps_for(plan: Plan, settings: TrainSettings, fit: Samples, of_block: bool = False) -> int:
    """Refinement does most of what 4-bit weights need, and little for activations under 8 bits."""
    bits = [config.policy.bits for _, value, config in plan.ports() if config.rounds and not value.is_initializer()]
    steps = _MORE_STEPS if is_under_4_bits(plan) or min(bits, default=8) < 8 else _STEPS
    if len(scopes_for(plan, settings)) > 1:  # Blocks see no augmentation, so more steps would only overfit them.
        steps += -steps // 2 if of_block else steps // 2
    # Where the model has a smaller batch size built in, a step is quicker and teaches less.
    shortfall = settings.batch_size / fit.with_batch_size(settings.batch_size).batch_size
    return settings.steps or round(steps * math.sqrt(max(shortfall, 1)))


def epoch_steps(fit: Samples, settings: TrainSettings) -> int | None:
    """Return the steps that `train.epochs` takes, end to end."""
    if settings.epochs is None:
        return None
    return math.ceil(settings.epochs * max(1, len(fit) // (fit.batch_size * settings.processes)))


def scopes_for(plan: Plan, settings: TrainSettings) -> list[str]:
    if settings.scope == "both" or (settings.scope == "auto" and is_under_4_bits(plan)):
        return ["blocks", "model"]
    return ["blocks" if settings.scope == "blocks" else "model"]


def is_under_4_bits(plan: Plan) -> bool:
    """Under 4 bits, refinement leaves so little of a model that training must rebuild it."""
    return any(root.policy.bits < 4 for root in plan.groups())


def lr_schedule(step: int, steps: int) -> float:
    """Return the factor on the learning rates: a linear warm-up, for Adam's large first steps, and cosine decay."""
    return min(1, (step + 1) / (_WARM_UP_SHARE * steps)) * (1 + math.cos(math.pi * step / steps)) / 2
