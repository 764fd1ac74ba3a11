"""Opens, checks and splits the data that the settings name."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from quantmill.data.checks import sample_warnings, unused_settings
from quantmill.data.default_inputs import add_defaults, without_filled
from quantmill.data.io.columns import match_warnings
from quantmill.data.io.labels import numbering_warnings
from quantmill.data.io.npy import ARRAY_SUFFIXES, open_arrays
from quantmill.data.io.spill import Spill
from quantmill.data.published import Published, notes_on
from quantmill.data.readers import Request
from quantmill.data.readers.arrays import rows, to_numpy
from quantmill.data.readers.objects import fields, is_array, unbatched
from quantmill.data.readers.selection import existing, open_source, takes_request
from quantmill.data.samples import Samples
from quantmill.data.source import LABELS, Columns, Source, no_samples
from quantmill.data.split import Split, draw
from quantmill.errors import InputError
from quantmill.graph.interface import Interface
from quantmill.plugins import bind, blamed_on, code_digest
from quantmill.settings.data import DataSettings, EvalSettings
from quantmill.storage import json_digest


def open_data(
    data: DataSettings,
    evaluation: EvalSettings,
    interface: Interface,
    seed: int,
    *,
    source: Any = None,
    eval_source: Any = None,
    published: Published | None = None,
) -> Split:
    """Check, hash and split the data. `source` and `eval_source` are in-memory data, used in place of the paths."""
    has_eval = eval_source is not None or evaluation.path is not None
    given, published = data, published or Published()
    data, taken = published.settings_for(given, interface)
    config = published.decoding(given, interface)
    fitted = _open("data", data, source, interface, config)
    fit, select, verify = draw(fitted, seed, hold_out=not has_eval)
    verified, description = fitted, fitted.description
    if has_eval:
        resize, crop = evaluation.resize or data.resize, evaluation.crop or data.crop
        settings = replace(data, path=evaluation.path, labels=evaluation.labels, resize=resize, crop=crop)
        verified = _open("eval", settings, eval_source, interface, config, fitted.columns)
        verify = np.arange(len(verified), dtype=np.int64)
        _, _, steps = description.partition(", ")
        count, _, eval_steps = verified.description.partition(", ")
        description += f"; to evaluate, {count if steps == eval_steps else verified.description}"
    score_digest = code_digest("eval.score", evaluation.score) if evaluation.has_own_score else ""
    split = Split(
        fit=Samples(fitted, interface, fit, data.batch_size),
        calibration=Samples(fitted, interface, fit[: data.samples], data.batch_size),
        select=Samples(fitted, interface, select, data.batch_size),
        verify=Samples(verified, interface, verify, data.batch_size, score_digest),
        has_eval=has_eval,
        description=description,
    )
    warnings = [
        *fitted.warnings,
        *verified.warnings,
        *match_warnings(fitted.columns, verified.columns),
        *numbering_warnings(fitted.classes, verified.classes),
        *unused_settings(given, evaluation, split.fit, split.verify),
        *sample_warnings(split),
    ]
    origins = dict.fromkeys(item.annotations.origin for item in (fitted, verified) if item.annotations)
    notes = [*notes_on(taken, fitted.settings_used | verified.settings_used)]
    notes += [f"The labels come from {origin}." for origin in origins]
    return replace(split, warnings=tuple(dict.fromkeys(warnings)), notes=tuple(notes))


def _open(
    section: str,
    data: DataSettings,
    content: Any,
    interface: Interface,
    config: Mapping[str, Any],
    like: Columns | None = None,
) -> Source:
    request = Request(without_filled(interface, data.fill), data, like, config=config, section=section)
    source = open_source(section, content, request)
    source.config, source.discovers = config, data.discover
    source.digest = json_digest([source.digest, config]) if config else source.digest
    if not len(source):
        raise no_samples(data.path if content is None and data.path else f"The {section}")
    add_defaults(source, interface, data.fill, data.sample_rate)
    return source


def first_inputs(
    data: DataSettings, source: Any, forward: Callable[..., Any] = lambda *inputs: None
) -> Mapping[str, np.ndarray] | Sequence[np.ndarray]:
    """Return a batch of two from array-like data, with which to export a module that has no interface yet.

    What the module's `forward` has no argument for is not an input.
    """
    if source is None or isinstance(source, str | os.PathLike):
        source = _stored(data, data.path if source is None else os.fspath(source))
    if isinstance(source, Mapping):
        return {str(name): _two(source[name]) for name in _input_names(source, forward)}
    if is_array(source):
        return [_two(source)]
    with blamed_on("Reading the first samples"):
        if not hasattr(source, "__len__") and not hasattr(source, "__iter__"):
            raise InputError(f"The data is of type {type(source).__name__}. Give arrays or a sequence of samples.")
        if source is iter(source) and not data.loader.get("_target_"):
            raise InputError("To export a module, the data is read twice. Give a list in place of an iterator.")
        items = [fields(item) for item in islice(unbatched(source), 2)]
    if not items:
        raise no_samples("The data")
    if isinstance(items[0][0], Mapping):
        return {name: _two([parts[0][name] for parts in items]) for name in _input_names(items[0][0], forward)}
    columns = list(zip(*items, strict=False))
    if len(columns) > 1 and _is_label(columns[-1][0]):
        columns.pop()
    while len(columns) > 1 and not _takes(forward, len(columns)):
        columns.pop()
    return [_two(column) for column in columns]


def _is_label(part: Any) -> bool:
    """Return whether the last part of a sample is one value, or a structure that no input could be."""
    if isinstance(part, Mapping) or (isinstance(part, list | tuple) and any(isinstance(x, Mapping) for x in part)):
        return True
    return to_numpy(part).ndim == 0


def _input_names(sample: Mapping[str, Any], forward: Callable[..., Any]) -> list[str]:
    names = [name for name in sample if name != LABELS]
    if _takes(forward, len(names)):
        return names
    arguments = inspect.signature(forward).parameters
    if named := [name for name in names if name in arguments]:
        return named
    raise InputError(
        f"The data holds {', '.join(map(str, names))}, but the module's forward takes {', '.join(arguments)}. "
        f"Name the inputs after its arguments, and the labels '{LABELS}'."
    )


def _takes(forward: Callable[..., Any], count: int) -> bool:
    try:
        with suppress(ValueError):  # TorchScript's has no signature, and the export says what is wrong with it.
            inspect.signature(forward).bind_partial(*range(count))
    except TypeError:
        return False
    return True


def _stored(data: DataSettings, path: str | None) -> Any:
    if data.loader.get("_target_"):
        if takes_request(reader := bind("data.loader", data.loader)):
            raise InputError("A module does not state its inputs, so its loader gets no request. Export it to ONNX.")
        with blamed_on(f"The loader {data.loader['_target_']}"):
            return reader(*([] if path is None else [path]))
    file = existing("data.path", path)
    if file.suffix.lower() not in ARRAY_SUFFIXES:
        raise InputError(
            f"A module does not state its inputs, so {file} cannot be prepared for it. "
            "Give the data as arrays, or export the module to ONNX first."
        )
    return open_arrays(file, Spill(str(file)))


def _two(values: Any) -> np.ndarray:
    """Return the first two samples, or the first twice. Floats become float32, as a module's weights are."""
    if is_array(values) and not values.shape:
        pair = rows(values, 0, 1).reshape(())
    else:
        found = list(rows(values, 0, 2)) if is_array(values) else [to_numpy(row) for row in values[:2]]
        if not found:
            raise no_samples("The data")
        pair = np.stack([found[0], found[-1] if found[-1].shape == found[0].shape else found[0]])
    if pair.dtype.kind not in "biuf":
        raise InputError("A module does not state its inputs, so the data must be numbers. Give it as arrays.")
    return np.array(pair, dtype=np.float32 if pair.dtype == np.float64 else pair.dtype.newbyteorder("="), order="C")
