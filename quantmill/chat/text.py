"""The windows of tokens that a run calibrates, selects and verifies on: the user's, and the model's own."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from safetensors.numpy import load_file, save_file

from quantmill.chat.feeds import IDS, LOGITS
from quantmill.chat.source import ChatSource
from quantmill.data import Samples, Split, first, open_data
from quantmill.data.source import Sample, Source
from quantmill.errors import InputError
from quantmill.graph.interface import Interface, TensorSpec
from quantmill.settings import EvalSettings, Settings

TOKENS = Interface(
    (TensorSpec(IDS, "int64", ("batch", "sequence")),), (TensorSpec(LOGITS, "float32", ("batch", "sequence", None)),)
)
_HELD_OUT = 8  # Windows of each origin, to select on and again to verify on.
_MAX_EVALUATED = 32
_DEFAULT_LENGTH, _MIN_LENGTH = 256, 8
_FILE = "text.safetensors"


class _NoText(Source):
    digest, description = "", "the model's own text"

    def __len__(self) -> int:
        return 0

    def stored(self, index: int) -> Sample:
        raise IndexError(index)


def window_length(settings: Settings, source: ChatSource) -> int:
    length = settings.data.max_length or min(_DEFAULT_LENGTH, source.context_length)
    if not _MIN_LENGTH <= length <= source.context_length:
        raise InputError(f"data.max_length is {length}. For this model, give {_MIN_LENGTH} to {source.context_length}.")
    return length


def open_text(settings: Settings, source: ChatSource, data: Any, eval: Any) -> Split:
    """Return the user's text, whose parts may be empty. `data` and `eval` stand in for the paths."""
    tokenizer, unit = settings.data.tokenizer or str(source.folder), settings.data.text_unit
    unit = "window" if unit == "auto" else unit
    reading = replace(settings.data, tokenizer=tokenizer, max_length=window_length(settings, source), text_unit=unit)
    has_data = data is not None or reading.path is not None or reading.loader.get("_target_") is not None
    has_eval = eval is not None or settings.eval.path is not None
    if not has_data and reading.generated_share == 0:
        raise InputError(
            "With data.generated_share=0 there is no text to calibrate on. Add data.path, or leave it out."
        )
    none = Samples(_NoText(), TOKENS, np.zeros(0, np.int64), reading.batch_size)
    split = Split(none, none, none, none, has_eval, none.source.description)
    if has_data or has_eval:
        # The evaluation text is opened as data too, where there is no other.
        reading = reading if has_data else replace(reading, path=settings.eval.path)
        given = open_data(
            reading,
            EvalSettings(settings.eval.path),
            TOKENS,
            settings.seed,
            source=data if has_data else eval,
            eval_source=eval,
        )
        verify = given.verify.some(_MAX_EVALUATED, 0) if has_eval else first(given.verify, _HELD_OUT)
        if has_data:
            own = given.calibration.take(range(len(given.calibration) - _displaced(settings, len(given.calibration))))
            description = given.description.replace(f" by {source.folder}", "")
            split = Split(own, own, first(given.select, _HELD_OUT), verify, has_eval, description, _warnings(given))
        else:
            split = replace(split, verify=verify)
    _require_fitting(split, source)
    return split


def _require_fitting(split: Split, source: ChatSource) -> None:
    parts = split.calibration, split.select, split.verify
    for ids in (batch.inputs[IDS] for part in parts for batch in part.batches()):
        if ids.shape[1] > source.context_length:
            raise InputError(f"A sample has {ids.shape[1]} tokens. Cut it to the model's {source.context_length}.")
        if not ids.size or ids.min() < 0 or ids.max() >= (source.vocabulary or np.inf):
            raise InputError("A sample is empty, or has tokens outside the model's vocabulary. Use its own tokenizer.")


def _displaced(settings: Settings, count: int) -> int:
    """How many of the user's windows give way to the model's."""
    return max(0, count - round(settings.data.samples * (1 - settings.data.generated_share)))


def _warnings(given: Split) -> tuple[str, ...]:
    """The model's own text makes up for few samples, and token arrays need none of the settings that were added."""
    added = "data.tokenizer", "data.max_length", "data.text_unit", "Too few samples", "The labels are not used"
    return tuple(warning for warning in given.warnings if not warning.startswith(added))


@dataclass(frozen=True)
class OwnText:
    """Each part is windows x tokens."""

    calibration: np.ndarray
    select: np.ndarray
    verify: np.ndarray

    @staticmethod
    def counts(settings: Settings, data: Split) -> list[int]:
        """Return how many windows the model is to write for each part."""
        if settings.data.generated_share == 0:
            return [0, 0, 0]
        calibration = 0 if settings.refine.method == "none" else settings.data.samples - len(data.calibration)
        return [calibration, _HELD_OUT, 0 if data.has_eval else _HELD_OUT]

    def save(self, folder: Path) -> None:
        save_file({name: np.ascontiguousarray(part) for name, part in vars(self).items()}, folder / _FILE)

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls(**load_file(folder / _FILE))


def batches_of(given: Samples, own: np.ndarray, max_tokens: int = 2048) -> list[np.ndarray]:
    """Return the user's windows and the model's, in batches of equal length."""
    size = max(1, min(given.wanted_batch_size, max_tokens // own.shape[1]))
    theirs = [batch.inputs[IDS] for batch in given.with_batch_size(size).batches()]
    return theirs + [own[start : start + size] for start in range(0, len(own), size)]
