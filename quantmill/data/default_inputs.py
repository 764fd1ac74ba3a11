"""Inputs that the data does not hold: the user's constants, masks that hide nothing, and empty caches."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from quantmill.data.input_shapes import all_stackable, fixed, is_float, is_integer, require_convertible
from quantmill.data.source import Sample, Source
from quantmill.errors import InputError, suggest
from quantmill.graph.interface import Interface, TensorSpec
from quantmill.storage import json_digest

_CACHE = re.compile(r"past(_key_values|_key|_value)?[._]\d.*")
_RATES = ("sr", "sample_rate", "sampling_rate")


def without_filled(interface: Interface, fill: Mapping[str, Any]) -> Interface:
    """Return the interface with only those inputs that the data must provide."""
    names = [spec.name for spec in interface.inputs]
    for name in fill:
        if name not in names:
            raise InputError(f"data.fill names '{name}', which is not an input of the model. {suggest(name, names)}")
    left = tuple(spec for spec in interface.inputs if spec.name not in fill)
    if not left:
        raise InputError("No input of the model is left for the data to feed. Check the model, and data.fill.")
    return Interface(left, interface.outputs)


class Filled(Source):
    """A source completed to the model's whole interface."""

    def __init__(self, source: Source, interface: Interface, fill: Mapping[str, Any], sample_rate: int | None) -> None:
        super().__init__()
        self.description, self.warnings, self.padding = source.description, source.warnings, source.padding
        self.has_labels, self.classes, self.raw_values = source.has_labels, source.classes, source.raw_values
        self.paired, self.next_token = source.paired, source.next_token
        self.columns, self.settings_used = source.columns, source.settings_used
        self._source, self._interface = source, interface
        first = source.read(0).inputs
        self._fed = [spec for spec in interface.inputs if spec.name in first]
        self._values = {
            spec: _given(spec, fill[spec.name]) if spec.name in fill else _implied(spec, source, sample_rate)
            for spec in interface.inputs
            if spec.name not in first
        }
        if any(spec.name in _RATES and spec.name not in fill for spec in self._values):
            self.settings_used |= {"sample_rate"}
        self.constants = {spec.name: value.tolist() for spec, value in self._values.items()}
        self.digest = json_digest([source.digest, self.constants, source.padding])
        shapes = {name: value.shape for name, value in self.read(0).inputs.items()}
        self.stackable = all_stackable(shapes, interface, "the data and data.fill") and source.stackable

    def __len__(self) -> int:
        return len(self._source)

    def name(self, index: int) -> str:
        return self._source.name(index)

    def read(self, index: int) -> Sample:
        sample = self._source.read(index)
        made = {spec.name: self._shaped(spec, value, sample) for spec, value in self._values.items()}
        return Sample(sample.inputs | made, sample.label)

    def label(self, index: int) -> np.ndarray | None:
        return self._source.label(index)

    def unknown_tokens(self, index: int) -> tuple[int, int] | None:
        return self._source.unknown_tokens(index)

    def fingerprint(self, index: int) -> bytes:
        return self._source.fingerprint(index)

    def _shaped(self, spec: TensorSpec, value: np.ndarray, sample: Sample) -> np.ndarray:
        """Spread a single number over the input's shape, taking open sizes from the sample."""
        if value.ndim or not spec.shape:
            return value
        known: dict[Any, int] = {}
        for fed in self._fed:
            known |= zip(reversed(fed.shape or ()), reversed(sample.inputs[fed.name].shape), strict=False)
        known.pop(None, None)
        main = sample.inputs[self._fed[0].name].shape
        rank = len(spec.shape)
        shape: list[Any] = []
        for axis, size in enumerate(spec.shape):
            beside = main[axis - rank] if _is_mask(spec) and axis and rank - axis <= len(main) else 1
            shape.append(fixed(size) or (0 if axis and _CACHE.fullmatch(spec.name) else known.get(size, beside)))
        lead = (self._fed[0].shape or (None,))[0]
        has_batch_axis = fixed(spec.shape[0]) in (None, fixed(lead))
        return np.broadcast_to(value, shape[1:] if has_batch_axis else shape)


def _is_mask(spec: TensorSpec) -> bool:
    return spec.name in ("pixel_mask", "attention_mask")


def _given(spec: TensorSpec, value: Any) -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError:
        raise InputError(f"data.fill.{spec.name} has rows of different lengths. The model takes {spec}.") from None
    require_convertible(array, spec, "data.fill")
    return array


def _implied(spec: TensorSpec, source: Source, sample_rate: int | None) -> np.ndarray:
    if _is_mask(spec):
        return np.asarray(1)
    if (_CACHE.fullmatch(spec.name) and is_float(spec)) or spec.name == "use_cache_branch":
        return np.asarray(0)
    if sample_rate and is_integer(spec) and spec.name in _RATES:
        return np.asarray(sample_rate)
    raise InputError(
        f"The model also takes {spec}, which the data ({source.description}) does not provide. "
        "Give its value in data.fill, or use an .npz with one array for each input."
    )
