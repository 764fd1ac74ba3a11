"""Gives a model's free dimensions a size, as an NPU's compiler needs."""

import dataclasses
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from quantmill.errors import InputError, suggest
from quantmill.graph.io import protos, validation
from quantmill.graph.io.reader import read_model
from quantmill.graph.io.source import SourceModel
from quantmill.graph.io.writer import save_onnx
from quantmill.graph.nodes import name_of
from quantmill.graph.passes.shape_inference import forget_annotations
from quantmill.storage import json_digest


def with_fixed_shapes(source: SourceModel, shapes: Mapping[str, Any] | None, workspace: Path) -> SourceModel:
    """Apply `model.shapes`. The data is then read for the fixed inputs, and loading folds what shapes decide."""
    if not shapes:
        return source
    model = read_model(source.loaded_from)
    fix_shapes(model, _by_input(model, shapes))
    workspace.mkdir(parents=True, exist_ok=True)
    copy = Path(tempfile.mkdtemp(prefix="source-", dir=workspace)).absolute() / "model.onnx"
    save_onnx(model, copy, single_file_limit=0)
    interface, digest = protos.interface_of(validation.read_proto(copy)), json_digest([source.digest, dict(shapes)])
    return dataclasses.replace(source, interface=interface, digest=digest, mapped_copy=copy)


def fix_shapes(model: ir.Model, shapes: Mapping[str, Sequence[Any]]) -> None:
    """Set the shapes of the named inputs. An output's dimension follows an input's of the same name."""
    sizes: dict[str | None, Any] = {}
    for value in fed_inputs(model):
        if (shape := shapes.get(name_of(value))) is not None:
            named = zip(map(_name, value.shape or ()), shape, strict=False)
            sizes |= {name: size for name, size in named if name}
            value.shape = ir.Shape(shape)
    for value in model.graph.outputs:
        if value.shape is not None and not value.is_graph_input():
            value.shape = ir.Shape([sizes.get(_name(size), size) for size in value.shape])
    forget_annotations(model)


def fed_inputs(model: ir.Model) -> list[ir.Value]:
    return [value for value in model.graph.inputs if not value.is_initializer()]


def _by_input(model: ir.Model, given: Mapping[str, Any]) -> dict[str, list[Any]]:
    inputs = {name_of(value): value for value in fed_inputs(model)}
    dimensions = [name for value in inputs.values() for size in value.shape or () if (name := _name(size))]
    sizes: dict[str | None, int] = {}
    for key, sized in given.items():
        is_shape = isinstance(sized, list)
        if not all(type(size) is int and size > 0 for size in (sized if is_shape else [sized])):
            raise InputError(f"model.shapes.{key} is {sized!r}. Give a size above 0, or a list of them for an input.")
        if key not in (known := list(inputs) if is_shape else dimensions):
            kind, other = ("input", "") if is_shape else ("free dimension", " For an input, give a list of sizes.")
            raise InputError(
                f"model.shapes names '{key}', but the model has no such {kind}. "
                f"{suggest(key, known) if known else 'None of its dimensions has a name.'}{other}"
            )
        for name, size in _named_sizes(inputs[key], sized) if is_shape else [(key, sized)]:
            if sizes.setdefault(name, size) != size:
                raise InputError(f"model.shapes gives '{name}' the sizes {sizes[name]} and {size}. Give it one.")
    declared = {name: value.shape for name, value in inputs.items() if value.shape is not None}
    shapes = {name: [sizes.get(_name(size), size) for size in shape] for name, shape in declared.items()}
    return shapes | {key: sized for key, sized in given.items() if isinstance(sized, list)}


def _named_sizes(value: ir.Value, shape: list[int]) -> list[tuple[str, int]]:
    if value.shape is None:
        return []
    pairs = list(zip(value.shape, shape, strict=False))
    if len(value.shape) != len(shape) or any(isinstance(old, int) and 0 < old != new for old, new in pairs):
        raise InputError(
            f"model.shapes.{value.name} is {shape}, but that input has the shape {value.shape}. "
            "Give a size for each axis, and keep those that are fixed."
        )
    return [(name, new) for old, new in pairs if (name := _name(old))]


def _name(size: int | ir.SymbolicDim) -> str | None:
    """Paddle writes a question mark for every free dimension."""
    return None if isinstance(size, int) or size.value == "?" else size.value
