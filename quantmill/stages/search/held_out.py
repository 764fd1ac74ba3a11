"""How good a plan is on samples of `data.path`, and how much worse it may be on others."""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from quantmill.data import Batch, Samples, Split
from quantmill.graph.analysis.compared_tensors import between_selections
from quantmill.graph.analysis.selections import Selections, held_names, holding
from quantmill.metrics import Scorer
from quantmill.metrics.comparison import Drop, disagreement, score_drop
from quantmill.ort_session import Runner
from quantmill.stages.batches import tracked_batches
from quantmill.stages.selected_outputs import aligned
from quantmill.stages.sqnr import ErrorSums, SqnrMeter

Values = Mapping[str, Any]

_MAX_BYTES = 1e9  # Of the inputs and float outputs that are kept. A language model's logits are large.
_MIN_MARGIN_DB, _MAX_FOR_CHANCE_DB, _MAX_FOR_SHIFT_DB = 0.25, 4.0, 4.0
_LEAST_POINTS, _LONGEST_STEP_DB = 1e-3, 12.0
_ERRORS_OF_SQNR = 2  # Standard errors.
_ONLY_TIES_CHANGE_DB = 30.0  # From here up, the answers that change are near ties, which fall either way.


class Accuracy(NamedTuple):
    sqnr_db: float
    sure_sqnr_db: float  # With the margin for chance.
    safe_sqnr_db: float  # Also with that for data in which hard samples are more common.
    drop: float | None = None
    sure_drop: float | None = None
    disagreement: float | None = None  # For a known task: 100 less the agreement.


def unseen(data: Split, most: int, least: int = 0) -> Samples:
    """Return samples that calibration did not fit on; then, to reach `least`, those that it did."""
    indices = np.concatenate([data.select.indices, data.fit.indices[len(data.calibration) :]])
    indices = np.concatenate([indices, data.calibration.indices[: max(least - len(indices), 0)]])
    return dataclasses.replace(data.select, indices=np.array(list(dict.fromkeys(indices))[:most]))


class HeldOut:
    def __init__(
        self,
        samples: Samples,
        names: list[str],
        run_float: Runner,
        scorer: Callable[[], Scorer | None] = lambda: None,
        model: ir.Model | None = None,
        as_served: bool = False,
    ) -> None:
        """The selections of `model` are held. With `as_served`, its outputs also count with their own."""
        self._names, self._scorer, self._float_scorer = names, scorer, scorer()
        self._held, self._lenient = ([], set()) if model is None else (held_names(model), between_selections(model))
        self._selected = Selections(model).selected_outputs() if model is not None and as_served else {}
        self._cases: list[tuple[Batch, Mapping[str, Any]]] = []
        kept = 0
        for batch in tracked_batches(samples, "Running the float model"):
            reference = run_float(batch.inputs)
            self._cases.append((batch, reference))
            if self._float_scorer is not None:
                self._float_scorer.update(reference, batch)
            kept += sum(getattr(item, "nbytes", 0) for item in (*batch.inputs.values(), *reference.values()))
            if kept > _MAX_BYTES:
                break

    def __len__(self) -> int:
        return sum(batch.count for batch, _ in self._cases)

    def evaluate(self, run: Runner, run_served: Runner | None = None) -> Accuracy:
        """The two are as `exported_runners` returns them."""
        scorer, parts, served_parts = self._scorer(), list[SqnrMeter](), list[SqnrMeter]()
        for batch, reference in self._cases:
            feed = holding(batch.inputs, reference, self._held)
            held = run(feed)
            served = held if run_served is None else run_served(feed)
            if scorer is not None:
                scorer.update(served, batch)
            parts += _by_sample(self._names, reference, held, batch, self._lenient)
            served_parts += _by_sample(list(self._selected), *aligned(reference, served, self._selected), batch)
        by_output = [_with_margins([part.tensors[name] for part in parts]) for name in self._names]
        by_output += [_with_margins([part.tensors[name] for part in served_parts]) for name in self._selected]
        sqnr_db, sure_db, safe_db = map(min, zip(*by_output, strict=True))
        if scorer is None or self._float_scorer is None:
            return Accuracy(sqnr_db, sure_db, safe_db)
        lost, apart = score_drop(self._float_scorer, scorer), disagreement(self._float_scorer, scorer)
        if (drop := lost or apart) is None:
            return Accuracy(sqnr_db, sure_db, safe_db)
        return Accuracy(sqnr_db, sure_db, safe_db, drop.points, _bound(drop, sqnr_db), apart.points if apart else None)


def _by_sample(
    names: list[str], reference: Values, result: Values, batch: Batch, lenient: Collection[str] = ()
) -> Iterator[SqnrMeter]:
    """Outputs that have no axis of samples count as one."""
    sizes = {tuple(getattr(side[name], "shape", ()))[:1] for side in (reference, result) for name in names}
    if sizes != {(batch.count + batch.padding,)}:
        yield _compared(SqnrMeter(names, lenient), reference, result, batch)
        return
    for row in (slice(index, index + 1) for index in range(batch.count)):
        one = Batch({}, None, 1, visible=None if batch.visible is None else batch.visible[row])
        expected, actual = ({name: side[name][row] for name in names} for side in (reference, result))
        yield _compared(SqnrMeter(names, lenient), expected, actual, one)


def _compared(meter: SqnrMeter, reference: Values, result: Values, batch: Batch) -> SqnrMeter:
    meter.add(reference, result, batch)
    return meter


def _with_margins(parts: list[ErrorSums]) -> tuple[float, float, float]:
    signal, noise = np.array([(part.signal, part.noise) for part in parts]).T
    sqnr_db = ErrorSums(float(signal.sum()), float(noise.sum())).sqnr_db
    if not (signal.sum() > 0 and 0 < noise.sum() < math.inf):
        return sqnr_db, sqnr_db, sqnr_db
    # The standard error of the logarithm of a ratio of two means.
    error_db = 10 / math.log(10) * float(np.std(signal / signal.mean() - noise / noise.mean())) / math.sqrt(len(parts))
    sure_db = sqnr_db - min(_MIN_MARGIN_DB + _ERRORS_OF_SQNR * error_db, _MAX_FOR_CHANCE_DB)
    # Where a few samples hold most of the error, it depends on how common such samples are in the data to come.
    skew_db = 10 * math.log10(noise.mean() / max(np.median(noise), 1e-9 * noise.mean()))
    return sqnr_db, sure_db, sure_db - min(max(skew_db, 0), _MAX_FOR_SHIFT_DB)


def _bound(drop: Drop, sqnr_db: float) -> float:
    """One standard error only: a few changed answers make it so large that two would pass next to nothing."""
    if not math.isfinite(drop.points):
        return math.inf
    is_chance = sqnr_db >= _ONLY_TIES_CHANGE_DB and drop.points <= 2 * drop.standard_error
    return drop.points if is_chance else drop.points + drop.standard_error


def spare_db_of_task(accuracy: Accuracy, allowed: float) -> float:
    """Answers change about in proportion to the amplitude of the noise."""
    ratio = max(allowed, _LEAST_POINTS) / max(accuracy.disagreement or 0, _LEAST_POINTS)
    return min(max(20 * math.log10(ratio), -_LONGEST_STEP_DB), _LONGEST_STEP_DB)
