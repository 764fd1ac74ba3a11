"""Whether one file beats another by more than chance: a paired bootstrap on the same samples, in ONNX Runtime."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from quantmill.chat.folder import ExportFolder
from quantmill.chat.verification import kl_by_window
from quantmill.data import Batch
from quantmill.data.input_shapes import fixed
from quantmill.errors import InputError, first_line, is_out_of_memory
from quantmill.graph import Interface
from quantmill.graph.io.model_folder import open_folder
from quantmill.graph.io.protos import interface_of
from quantmill.graph.io.validation import read_proto
from quantmill.metrics import Scorer, make_scorer, score_changes
from quantmill.metrics.bootstrap import resamplings
from quantmill.metrics.comparison import disagreement
from quantmill.metrics.selection import make_judge
from quantmill.ort_session import open_runner, open_session, runner_of, session_options
from quantmill.pipeline.inputs import Inputs
from quantmill.settings import EvalSettings
from quantmill.stages.sqnr import SQNR_LIMIT_DB, SqnrMeter
from quantmill.usage.generation import Generator

_LOSING_REPLICATES_PERCENT = 2.5  # The lead's 95% interval, as the report gives it, must lie above zero.
_MIN_UNITS = 8  # A bootstrap of fewer is sure of too much.
_SQNR_UNITS = 128


class Incomparable(Exception):
    """A clause that says why the other file cannot be measured."""


@dataclass(frozen=True)
class Measure:
    ours: float
    theirs: float
    sign: int  # 1 if higher is better.
    is_clear_win: bool

    @property
    def is_no_worse(self) -> bool:
        return self.sign * self.ours >= self.sign * self.theirs


@dataclass(frozen=True)
class Comparison:
    score: Measure | None
    sqnr_db: Measure | None
    kl: Measure | None = None
    agreement: Measure | None = None

    @property
    def closeness(self) -> Measure | None:
        """To the float model."""
        return self.sqnr_db or self.kl or self.agreement

    def words(self, side: str) -> str:
        """`side` is "ours" or "theirs"."""
        forms = [(self.score, "a score of {:.2f}"), (self.sqnr_db, "{:.1f} dB"), (self.kl, "a KL of {:#.3g}")]
        forms.append((self.agreement, "an agreement of {:.1f}"))
        return " and ".join(form.format(getattr(measure, side)) for measure, form in forms if measure) or "no figure"


def compare_files(ours: Path, theirs: Path, inputs: Inputs, settings: EvalSettings) -> Comparison:
    """Measure both now: the other file's own metrics may come from other samples."""
    samples, interface = inputs.data.verify, inputs.source.interface
    with _blaming(theirs):
        if _signature(interface_of(read_proto(theirs))) != _signature(interface_of(read_proto(ours))):
            raise InputError("it has other inputs or outputs")
        runners = open_runner(ours), open_runner(theirs)
        scorers = [scorer for _ in runners if (scorer := make_scorer(settings, samples, interface))]
        for batch in samples.batches() if scorers else ():
            for run, scorer in zip(runners, scorers, strict=True):
                scorer.update(run(batch.inputs), batch)
        names = [spec.name for spec in interface.outputs if spec.dtype.startswith("float")]
        meters, options = [_Sqnr(names) for _ in runners if names], session_options(optimize=not inputs.source.has_qdq)
        run_float = runner_of(open_session(inputs.source.loaded_from, options))
        size = min(samples.batch_size, max(len(samples) // _SQNR_UNITS, 1))
        for batch in samples.with_batch_size(size).batches() if meters else ():
            reference = run_float(batch.inputs)
            for run, meter in zip(runners, meters, strict=True):
                meter.reference = reference
                meter.update(run(batch.inputs), batch)
        return Comparison(_measure(*scorers) if scorers else None, _measure(*meters) if meters else None)


def compare_chat_folders(
    ours: Path, theirs: Path, reference: ExportFolder, windows: Sequence[np.ndarray]
) -> Comparison:
    with _blaming(theirs):
        if (other := ExportFolder.find(theirs)) is None:
            raise InputError("it is no chat model")
        own, held = kl_by_window(reference, [ExportFolder.at(ours), other], windows)
    leads = np.concatenate([times @ (held - own) for times in resamplings(len(windows))])
    is_clear = len(windows) >= _MIN_UNITS and bool(np.percentile(leads, _LOSING_REPLICATES_PERCENT) > 0)
    return Comparison(None, None, Measure(own.mean(), held.mean(), -1, is_clear))


def compare_generators(ours: Path, theirs: Path, inputs: Inputs, settings: EvalSettings) -> Comparison:
    samples, interface = inputs.data.verify, inputs.source.interface
    with _blaming(theirs):
        if not (theirs.is_dir() and (other := open_folder(str(theirs))).generates and inputs.folder):
            raise InputError("it is not an encoder and a decoder")
        scorers = []
        for generator in map(Generator, (open_folder(str(ours)), other, inputs.folder)):
            if (scorer := make_judge(settings, samples, interface)) is None:
                raise InputError("these samples have no score")
            for batch in samples.batches():
                scorer.update(generator(batch.inputs), batch)
            scorers.append(scorer)
    own, held = (disagreement(scorers[2], scorer) for scorer in scorers[:2])
    agreement = None
    if own and held:
        leads = None if own.replicates is None or held.replicates is None else held.replicates - own.replicates
        is_clear = (
            leads is not None and len(samples) >= _MIN_UNITS and np.percentile(leads, _LOSING_REPLICATES_PERCENT) > 0
        )
        agreement = Measure(100 - own.points, 100 - held.points, 1, bool(is_clear))
    return Comparison(_measure(*scorers[:2]) if scorers[0].result() else None, None, agreement=agreement)


@contextmanager
def _blaming(theirs: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The runtime's exceptions share no narrower base, and our own file is known to run.
        if is_out_of_memory(error):
            raise
        raise Incomparable(first_line(error).replace(str(theirs), "its file")) from error


def _signature(interface: Interface) -> list[set[tuple[object, ...]]]:
    """What a caller depends on. The names of open axes are no part of it."""
    return [
        {(spec.name, spec.dtype, *map(fixed, spec.shape or ())) for spec in specs}
        for specs in (interface.inputs, interface.outputs)
    ]


def _measure(ours: Scorer, theirs: Scorer) -> Measure:
    sign = 1 if ours.higher_is_better else -1
    changes = score_changes(theirs, ours) if ours.units >= _MIN_UNITS else None
    is_clear = changes is not None and bool(np.percentile(sign * changes, _LOSING_REPLICATES_PERCENT) > 0)
    return Measure(ours.result()["score"], theirs.result()["score"], sign, is_clear)


class _Sqnr(Scorer):
    """The SQNR of the worst output, kept by batch for the bootstrap."""

    name = "sqnr_db"
    reference: Mapping[str, np.ndarray]  # The float model's outputs for the coming batch.

    def __init__(self, names: list[str]) -> None:
        self._names = names
        self._sums: list[list[tuple[float, float]]] = []

    def update(self, outputs: Mapping[str, np.ndarray], batch: Batch) -> None:
        (meter := SqnrMeter(self._names)).add(self.reference, outputs, batch)
        self._sums.append([(meter.tensors[name].signal, meter.tensors[name].noise) for name in self._names])

    def result(self) -> dict[str, float]:
        return {"score": float(self.resampled(np.ones((1, self.units)))[0])}

    @property
    def units(self) -> int:
        return len(self._sums)

    def resampled(self, times: np.ndarray) -> np.ndarray:
        sums = np.nan_to_num(self._sums, nan=1e200, posinf=1e200)
        signal, noise = np.einsum("ru,uok->kro", times, sums) + 1e-100
        return np.asarray((10 * np.log10(signal / noise)).clip(-SQNR_LIMIT_DB, SQNR_LIMIT_DB).min(axis=1))
