"""Whether the verification samples can show accuracy at all. On flawed evidence a broken file scores well."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from quantmill.data import Batch, Samples, Split
from quantmill.data.checks import leakage
from quantmill.findings import some_of
from quantmill.graph.io.reader import read_model
from quantmill.graph.nodes import name_of
from quantmill.metrics.task import NO_ANSWER

_MAX_REPEATED_SHARE = 0.5
_MAX_UNKNOWN_SHARE = 0.5
_LEAKAGE_REMEDY = "Remove duplicates, give more samples, or give others as eval.path."
_MIN_VARIATION = 1e-4  # Relative: -80 dB, far under the noise of quantization.


class Flaw(NamedTuple):
    cause: str  # A clause in lower case.
    remedy: str


def sample_flaws(split: Split, *, trains: bool) -> Iterator[Flaw]:
    """Calibration data is not checked: where it is poor, sound verification samples show that."""
    share, overlap = leakage(split, trains)
    if _is_constant(split.verify):
        yield Flaw("the verification samples are constant", "Give real, varied samples.")
    elif share > _MAX_REPEATED_SHARE:
        yield Flaw(overlap, _LEAKAGE_REMEDY)
    if (unknown := split.verify.unknown_token_share or 0) > _MAX_UNKNOWN_SHARE:
        yield Flaw(
            f"{unknown:.0%} of the verification samples' tokens are unknown to the tokenizer",
            "Give the model's own tokenizer, and text in a language that it covers.",
        )


def leakage_warnings(split: Split, *, trains: bool) -> list[str]:
    """Warn of an overlap that is too small to be a flaw."""
    share, overlap = leakage(split, trains)
    return [f"The metrics are optimistic, as {overlap}. {_LEAKAGE_REMEDY}"] if 0 < share <= _MAX_REPEATED_SHARE else []


def all_flaws(of_samples: list[Flaw], details: Mapping[str, Any], model: Path) -> list[Flaw]:
    """`details` holds those of `FloatOutputs`, and what the float model's scorer said."""
    return [*of_samples, *_output_flaws(details, model, explained=bool(of_samples))]


def evidence_warnings(flaws: list[Flaw], details: Mapping[str, Any]) -> list[str]:
    warnings = [f"Accuracy cannot be verified, as {flaw.cause}. {flaw.remedy}" for flaw in flaws]
    return [*filter(None, [details.get("chance_warning")]), *warnings]


def _output_flaws(details: Mapping[str, Any], model: Path, explained: bool) -> Iterator[Flaw]:
    """With `explained`, flawed samples already account for outputs that are constant or no better than chance."""
    if outputs := details.get("non_finite_outputs"):
        weights = _non_finite_weights(model)
        yield Flaw(
            f"the float model gives NaN or infinity in {some_of(outputs)}",
            f"Its weights hold such values ({some_of(weights)}): export it again from a sound checkpoint."
            if weights
            else "Check the samples and their preprocessing.",
        )
    elif explained:
        return
    elif details.get("constant_outputs") or not details.get("has_signal", True):
        yield Flaw(
            "the float model gives the same outputs for every sample", "Check the samples and their preprocessing."
        )
    elif (details.get("chance_warning") or "").startswith(NO_ANSWER):
        yield Flaw("the float model gives no answer to compare", "Correct the preprocessing, or give other samples.")
    elif "near chance" in (details.get("chance_warning") or ""):
        yield Flaw(
            "the float model's score is near chance",
            "Correct the preprocessing or the labels, or set eval.score=none if the score does not apply.",
        )


class FloatOutputs:
    """Checks the float model's outputs for NaNs, and for whether they depend on the sample."""

    def __init__(self) -> None:
        self._non_finite: dict[str, None] = {}
        self._first: dict[str, np.ndarray] = {}
        self._samples, self._may_vary = 0, False

    def add(self, outputs: Mapping[str, Any], batch: Batch) -> None:
        self._samples += batch.count
        for name, output in outputs.items():
            if not isinstance(output, np.ndarray) or output.dtype.kind != "f":
                continue
            if _is_non_finite(batch.unmasked(output)):
                self._non_finite[name] = None
            size = batch.count + batch.padding
            if size > 1 and output.shape[:1] != (size,):
                self._may_vary = True  # Its samples cannot be told apart.
            elif not self._may_vary:
                rows = output if output.shape[:1] == (size,) else output[None]
                self._may_vary = not all(_is_close(row, self._first.setdefault(name, row)) for row in rows)

    @property
    def details(self) -> dict[str, Any]:
        is_constant = self._samples > 1 and bool(self._first) and not self._may_vary
        return {"non_finite_outputs": list(self._non_finite), "constant_outputs": is_constant}


def _is_non_finite(array: np.ndarray) -> bool:
    """Minus infinity is a mask."""
    return not (array < np.inf).all()


def _is_close(row: np.ndarray, first: np.ndarray) -> bool:
    """Element by element, so that a large offset in one does not hide the variation of another."""
    return row.shape == first.shape and np.allclose(row, first, rtol=_MIN_VARIATION, atol=0)


def _non_finite_weights(model: Path) -> list[str]:
    graph = read_model(model).graph
    return [
        name_of(value)
        for part in (graph, *graph.subgraphs())
        for value in part.initializers.values()
        if (tensor := value.const_value) is not None
        and tensor.dtype.is_floating_point()
        and tensor.size > 1  # A lone infinity is a bound of Clip.
        and _is_non_finite(tensor.numpy())
    ]


def _is_constant(samples: Samples) -> bool:
    """By value and not by hash, as 0.0 equals -0.0. A lone sample is constant if each input holds one value."""
    first = samples.source.read(int(samples.indices[0])).inputs
    if len(samples) == 1:
        return all((array == array.flat[0]).all() for array in first.values() if array.size)
    others = (samples.source.read(int(index)).inputs for index in samples.indices[1:])
    return all(np.array_equal(other[name], first[name]) for other in others for name in first)
