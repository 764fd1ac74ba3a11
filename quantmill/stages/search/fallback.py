"""The default fallback: the fewest layers at higher precision that bring an 8-bit model up to its floor."""

import numpy as np
import torch

from quantmill.backends import Backend
from quantmill.data import Split, first
from quantmill.findings import Findings
from quantmill.settings import Precision, Settings
from quantmill.stages.refine.float_fallback import slower_in_integers
from quantmill.stages.search import costs
from quantmill.stages.search.floors import SqnrFloor, TaskFloor, deciding_task
from quantmill.stages.search.outcome import Outcome, changes
from quantmill.stages.search.replanner import Replanner
from quantmill.stages.search.solver import Limit
from quantmill.stages.search.space import FLOAT, START, Choice, Space, weight_policy
from quantmill.stages.search.trials import Trial, explore

_SAMPLES_TO_WEIGH = 16
_MAX_FLOAT_WEIGHTS = 0.3
_COSTS = {"w8": 1.0, "w8a16": 1.05, FLOAT: 2.5}  # Of one layer: activations go before weights.
_COST_OF_FOLLOWER = 0.02
_MIN_GAIN_DB = 1.0  # For which a model that stays under the floor is still made slower.


@torch.no_grad()
def fall_back(replanner: Replanner, settings: Settings, data: Split, device: torch.device | str) -> Outcome:
    plan, task = replanner.with_overrides(), deciding_task(settings, data)
    floor = TaskFloor(plan, settings, data, device, task) if task else SqnrFloor(plan, settings, data, device)
    start, samples = floor.trial({}, plan), floor.samples
    if start.meets:
        return Outcome(plan, Findings())
    space = Space(replanner, settings, _activation_fallbacks(settings))
    objective, limits = _objective(space, costs.Work(space, samples, device)), _limits(space)
    errors = costs.errors(space, settings.target, first(samples, _SAMPLES_TO_WEIGH), device)

    def measure(choice: Choice) -> Trial:
        return floor.trial(choice, replanner.with_overrides(space.overrides(choice)))

    trials = explore(space, start, objective, errors, lambda trial: limits, measure)

    best_db = max(map(floor.above_db, trials))
    enough_db = 0 if best_db >= 0 else best_db - _MIN_GAIN_DB
    good = [trial for trial in trials if trial.meets] or [each for each in trials if floor.above_db(each) >= enough_db]
    final = chosen = min(good, key=lambda trial: objective @ space.vector(trial.choice))
    outcome = Outcome.of(space, trials, chosen, "fallback", "accuracy")
    if chosen.choice:
        # Conversions around the new float layers can cost all that the integer kernels beside them save.
        if settings.refine.method == "auto" and (slow := slower_in_integers(outcome.plan, settings, samples, device)):
            outcome.plan = replanner.with_overrides(outcome.overrides, slow)
            final = floor.trial(chosen.choice, outcome.plan)
        why = "under" if floor.above_db(start) < 0 else f"too near, on {len(floor)} samples, to"
        outcome.findings.notes.append(
            f"Fell back to higher precision: {changes(space, chosen.choice)}. The simulated {floor.measure} was "
            f"{floor.figure(start)}, {why} the floor of {floor.floor}, and is now {floor.figure(final)}. "
            "search.floor_db=null switches this off."
        )
        outcome.plan.fallback = outcome.findings.details["fallback"] = dict(chosen.choice)
    if floor.above_db(final) < 0:
        goal = f"an {floor.measure} of {floor.floor}" if task else floor.floor
        outcome.findings.warnings.append(
            f"The fallback cannot reach {goal} while most layers stay on integer kernels and "
            f"{1 - _MAX_FLOAT_WEIGHTS:.0%} of the weights in 8 bits: it gives {floor.figure(final)} in simulation. "
            f"To go further, use search=auto {floor.remedy}."
        )
    return outcome


def _activation_fallbacks(settings: Settings) -> list[str]:
    if Precision.parse(settings.precision).activation_bits is None:
        return []
    known = settings.target.known_precisions()
    return [precision for precision in ("w8", "w8a16") if precision in known and precision != settings.precision]


def _objective(space: Space, work: costs.Work) -> np.ndarray:
    """The number of layers. Among equals, those that compute least."""
    total = sum(work.products.values()) or 1

    def cost(name: str, option: str) -> float:
        if name not in space.layers:
            return _COST_OF_FOLLOWER
        return _COSTS[option] + work.products.get(name, 0) / total

    return space.costs(0 if option == START else cost(name, option) for name, option in space.picks)


def _limits(space: Space) -> list[Limit]:
    starts = {name: space.operation(name, START) for name in space.layers}
    fast = {
        name
        for name, operation in starts.items()
        if operation is not None and Backend.expects_integer_kernel(operation)
    }
    counts = costs.weight_counts(space)
    slowed = space.costs(name in fast and option != START for name, option in space.picks)
    in_float = space.costs(
        counts.get(name, 0) if space.operation(name, option) is None else 0 for name, option in space.picks
    )
    # The kernel for weights in blocks quantizes its input after all, which the simulation does not show.
    in_blocks = space.costs(option != START and _has_blocks(space, name, option) for name, option in space.picks)
    return [
        Limit(in_blocks, 0.5),
        Limit(slowed, max(len(fast) - 1, 0.5) / 2),
        Limit(in_float, _MAX_FLOAT_WEIGHTS * sum(counts.values())),
    ]


def _has_blocks(space: Space, name: str, option: str) -> bool:
    policy = weight_policy(space.operation(name, option))
    return policy is not None and policy.block_size is not None
