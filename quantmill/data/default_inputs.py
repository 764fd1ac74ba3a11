"""Inputs that the data does not hold: the user's constants, all-ones masks, and empty KV caches."""

import re
from collections.abc import Mapping
from functools import partial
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


def add_defaults(source: Source, interface: Interface, fill: Mapping[str, Any], sample_rate: int | None) -> None:
    """Make `source` give the model's whole interface."""
    first, constants = source.stored(0).inputs, {}
    fed = [spec for spec in interface.inputs if spec.name in first]
    for spec in (spec for spec in interface.inputs if spec.name not in first):
        value = _given(spec, fill[spec.name]) if spec.name in fill else _implied(spec, source, sample_rate)
        source.defaults[spec.name], constants[spec.name] = partial(_broadcast, spec, value, fed), value.tolist()
        if spec.name in _RATES and spec.name not in fill:
            source.settings_used |= {"sample_rate"}
    source.digest = json_digest([source.digest, constants, source.padding])
    shapes = {name: value.shape for name, value in source.read(0).inputs.items()}
    source.stackable &= all_stackable(shapes, interface, "the data and data.fill")


def _broadcast(spec: TensorSpec, value: np.ndarray, fed: list[TensorSpec], sample: Sample) -> np.ndarray:
    """Broadcast a scalar to the input's shape, taking dynamic sizes from the sample."""
    if value.ndim or not spec.shape:
        return value
    known: dict[Any, int] = {}
    for other in fed:
        known |= zip(reversed(other.shape or ()), reversed(sample.inputs[other.name].shape), strict=False)
    known.pop(None, None)
    main, rank = sample.inputs[fed[0].name].shape, len(spec.shape)
    shape: list[Any] = []
    for axis, size in enumerate(spec.shape):
        beside = main[axis - rank] if _is_mask(spec) and axis and rank - axis <= len(main) else 1
        shape.append(fixed(size) or (0 if axis and _CACHE.fullmatch(spec.name) else known.get(size, beside)))
    has_batch_axis = fixed(spec.shape[0]) in (None, fixed((fed[0].shape or (None,))[0]))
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
