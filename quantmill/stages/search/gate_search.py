"""`search=auto`: the fastest or the smallest plan that meets the gates."""

import dataclasses
from collections import Counter

import torch

from quantmill.backends import backend_of
from quantmill.data import Split, first
from quantmill.errors import InputError
from quantmill.findings import some_of
from quantmill.graph import SourceModel
from quantmill.graph.analysis.selections import Selections
from quantmill.graph.nodes import name_of
from quantmill.settings import GateSettings, Precision, Settings
from quantmill.stages.search import costs, latency_costs
from quantmill.stages.search.evaluator import SPEED_MARGIN, FileEvaluator
from quantmill.stages.search.floors import deciding_task
from quantmill.stages.search.outcome import Outcome, changes
from quantmill.stages.search.replanner import Replanner
from quantmill.stages.search.solver import Limit
from quantmill.stages.search.space import FLOAT, START, Space
from quantmill.stages.search.trials import Trial, explore

_SAMPLES_TO_WEIGH = 32
_OTHER_COST = {"speed": 0.1, "size": 0.04, "accuracy": 0.04}  # The most that size, or else time, adds to the aim.
_TIMING_NOISE = 1.03  # The starting plan stands unless another is faster by more than this.
_UNGATED_GROWTH = 1.05
_SIZE_MARGIN = 0.9998
_WIDE_MARGIN_DB = 4
_WIDTHS = (2, 3, 4, 6, 8)  # Tried on a target that takes any.


@torch.no_grad()
def meet_gates(
    replanner: Replanner, settings: Settings, source: SourceModel, data: Split, device: torch.device | str
) -> Outcome:
    as_served, by_default = settings.gate.min_sqnr_db is not None, not settings.gate.stated()
    settings = _gated(settings, data)
    if settings.gate.min_speedup is not None and not backend_of(settings.target).can_time():
        raise InputError(
            f"The search cannot judge gate.min_speedup, as the runtime of target={settings.target.name} is not where "
            "it runs. Set placement.search to a pool that has it, or leave the gate out."
        )
    space = Space(replanner, settings, precisions_to_try(settings))
    evaluator = FileEvaluator(space, settings, source, data, as_served, by_default)
    problem = Problem(space, settings, evaluator, device)
    trials = explore(space, evaluator.measure({}), problem.objective, problem.errors, problem.limits, evaluator.measure)
    if as_served and not any(trial.meets for trial in trials):
        trials += _with_exact_selections(space, problem, evaluator)
    if meeting := [trial for trial in trials if trial.meets]:
        chosen = min(meeting, key=problem.cost)
    else:
        chosen = min(trials, key=lambda trial: (trial.excess, -(trial.spare_db or 0)))
    outcome = Outcome.of(space, trials, chosen, "search", problem.aim)
    outcome.findings.notes.append(
        f"The search tried {len(trials)} plan{'s' * (len(trials) > 1)} on {len(evaluator.held_out)} samples"
        + (f", and set {changes(space, chosen.choice)}." if chosen.choice else ", and kept the one that it began with.")
    )
    margin_db = chosen.accuracy.sqnr_db - chosen.accuracy.safe_sqnr_db
    has_own_margin = settings.gate.min_sqnr_db is not None and settings.search.margin_db is None
    if chosen.meets and has_own_margin and margin_db > _WIDE_MARGIN_DB:
        outcome.findings.notes.append(
            f"The search left a margin of {margin_db:.1f} dB, as harder samples would lose that much. If data.path "
            "is like the data to come, and the model was not trained on it, search.margin_db=2 gives a cheaper plan."
        )
    if problem.aim == "speed" and not latency_costs.can_profile(settings.target):
        outcome.findings.notes.append("The target's kernels cannot be timed here, so bit operations stood in for time.")
    if not chosen.meets:
        outcome.findings.warnings.append(f"No plan met the gates with a margin. {problem.obstacle(chosen)}")
    return outcome


def _with_exact_selections(space: Space, problem: "Problem", evaluator: FileEvaluator) -> list[Trial]:
    """No estimate shows a changed selection, so search again with all that decides one in float."""
    deciding = (name_of(node) for node in Selections(space.plans[START].model.ir).deciding_nodes())
    exact = {name: FLOAT for name in deciding if FLOAT in space.columns.get(name, {})}
    if not exact or space.layers.keys() <= exact.keys():
        return []
    pinned = Limit(space.costs(name in exact and option != FLOAT for name, option in space.picks), 0.5)
    start, costs = evaluator.measure(exact), (problem.objective, problem.errors)
    return explore(space, start, *costs, lambda trial: [pinned, *problem.limits(trial)], evaluator.measure)


def _gated(settings: Settings, data: Split) -> Settings:
    """With no gate stated, a search meets the floor, which it measures itself."""
    if settings.gate.stated():
        return settings
    gate = GateSettings(max_drop=1.0) if deciding_task(settings, data) else GateSettings(settings.search.floor_db)
    return dataclasses.replace(settings, gate=gate, verify=dataclasses.replace(settings.verify, method="auto"))


def precisions_to_try(settings: Settings) -> list[str]:
    """Only for the sake of size are fewer bits tried, or 16-bit activations where float ones are on offer."""
    own, known = Precision.parse(settings.precision), dict.fromkeys(settings.target.known_precisions())
    shrinks = settings.search.objective == "size" or settings.gate.max_size_mb is not None

    def is_worth_trying(other: Precision) -> bool:
        if other.weight_bits not in (*_WIDTHS, own.weight_bits):
            return False
        if other.weight_bits < own.weight_bits and not shrinks:
            return False
        if other.activation_bits == 16 and own.activation_bits != 16:
            return shrinks or f"w{other.weight_bits}" not in known
        same_kind = other.is_float8 == own.is_float8 and other.activation_bits in (own.activation_bits, 8)
        return same_kind or other.activation_bits is None

    return [text for text in known if text != settings.precision and is_worth_trying(Precision.parse(text))]


class Problem:
    """With no gate on accuracy the aim is the least error, and a cost that has no gate may hardly grow."""

    def __init__(self, space: Space, settings: Settings, evaluator: FileEvaluator, device: torch.device | str) -> None:
        self._space, self._gate, self._start = space, settings.gate, space.vector({})
        self.aim = settings.search.objective if settings.gate.is_on_accuracy else "accuracy"
        work, feed = costs.Work(space, evaluator.samples, device), next(first(evaluator.samples, 1).batches()).inputs
        self._is_timed = evaluator.minds_speed and latency_costs.can_profile(settings.target)
        self.times = latency_costs.times(space, work, settings, feed) if self._is_timed else work.bit_operations(space)
        self.sizes = costs.sizes(space)
        weighed = first(evaluator.spliced or evaluator.samples, _SAMPLES_TO_WEIGH)
        self.errors = costs.errors(space, settings.target, weighed, device, on_this_processor=True)
        main = {"speed": self.times, "size": self.sizes, "accuracy": self.errors}[self.aim]
        other = self.sizes if self.aim == "speed" else self.times
        # Without a price on each change, noise in the timings would make many.
        changed = space.costs(option != START for _, option in space.picks) * min(1e-3, 0.02 / len(space.columns))
        worst = sum(other[list(options.values())].max() for options in space.columns.values())
        self.objective = main / (main @ self._start or 1) + _OTHER_COST[self.aim] * other / (worst or 1) + changed

    def limits(self, trial: Trial) -> list[Limit]:
        vector, gate, limits = self._space.vector(trial.choice), self._gate, []
        if gate.max_size_mb is not None and trial.size_mb is not None:
            room = 1e6 * (_SIZE_MARGIN * gate.max_size_mb - trial.size_mb)
            limits.append(Limit(self.sizes, self.sizes @ vector + room))
        if gate.min_speedup is not None and trial.speedup is not None:
            limits.append(Limit(self.times, self.times @ vector * trial.speedup / (gate.min_speedup * SPEED_MARGIN**2)))
        if self.aim == "accuracy":
            gated = (self.sizes, gate.max_size_mb), (self.times, gate.min_speedup)
            limits += [Limit(each, _UNGATED_GROWTH * each @ self._start) for each, bar in gated if bar is None]
        return limits

    def cost(self, trial: Trial) -> float:
        """By what was measured, wherever it was."""
        if self.aim == "accuracy":
            return -trial.accuracy.sqnr_db
        if self.aim == "size":
            return trial.size_mb or 0
        time = 1 / trial.speedup if self._is_timed and trial.speedup else self.times @ self._space.vector(trial.choice)
        return float(time) * (_TIMING_NOISE if trial.choice else 1)

    def obstacle(self, nearest: Trial) -> str:
        gate, accuracy = self._gate, nearest.accuracy
        if gate.max_size_mb is not None and (nearest.size_mb or 0) > gate.max_size_mb:
            return (
                f"The smallest takes {nearest.size_mb:.4g} MB. Raise gate.max_size_mb, or use a target of fewer bits."
            )
        if nearest.excess:
            return f"The fastest runs at {nearest.speedup:.3g} times the float model's speed. Lower gate.min_speedup."
        figures = f"{accuracy.sqnr_db:.1f} dB ({accuracy.safe_sqnr_db:.1f} after the margin)"
        if accuracy.drop is not None:
            figures += f" and a drop of {accuracy.drop:.2g} ({accuracy.sure_drop:.2g} after the margin)"
        binding = " and ".join(f"gate.{name}" for name in gate.stated() if name in ("min_speedup", "max_size_mb"))
        cause = f"More precision would break {binding}" if binding else "More precision did not get there"
        return (
            f"The nearest gives {figures}, and its largest errors are at {some_of(self._noisiest(nearest))}. "
            f"{cause}. Loosen a gate or search.margin_db, add samples, or train."
        )

    def _noisiest(self, trial: Trial) -> list[str]:
        space = self._space
        names = [name for name, _ in space.picks] + [junction.tensor for junction in space.junctions]
        errors = Counter[str]()
        for name, error in zip(names, self.errors * space.vector(trial.choice), strict=False):
            errors[name] += error
        return [name for name, _ in errors.most_common(3)]
