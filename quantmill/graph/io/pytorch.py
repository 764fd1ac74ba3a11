"""Exports PyTorch modules and torch.export programs to ONNX."""

import contextlib
import inspect
import io
import logging
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from quantmill.errors import InputError
from quantmill.graph.io.module_names import module_paths, name_after_modules
from quantmill.graph.nodes import NameSource, all_values

Example = Mapping[str, np.ndarray] | Sequence[np.ndarray]


def convert_program(path: Path, *, trust: bool) -> ir.Model:
    if not trust:
        raise InputError(
            f"Loading {path} can run code that is stored in it. If you trust its author, set model.trust=true; "
            "otherwise ask for an ONNX file."
        )
    try:
        with _quiet():
            return _export(torch.export.load(path))
    except Exception as error:
        raise InputError(
            f"Cannot convert {path} to ONNX: {_reason(error)}. Save it again with torch.export.save from this "
            "version of torch, or export it with torch.onnx.export."
        ) from error


def export_module(module: torch.nn.Module, example: Example | None) -> ir.Model:
    """Export in eval mode, with a dynamic first axis if the module allows that."""
    if example is None or len(example) == 0:
        raise InputError("An nn.Module needs example inputs to be exported. Give its data as arrays.")
    arrays = [example] if isinstance(example, np.ndarray | torch.Tensor) else example
    names = list(arrays) if isinstance(arrays, Mapping) else None
    tensors = [_as_input(array, module) for array in (arrays.values() if isinstance(arrays, Mapping) else arrays)]
    with _quiet(), _evaluating(module):
        with contextlib.suppress(Exception):  # Any fault that is not the batch size's shows again below.
            return _export_call(module, names, tensors, dynamic=True)
        try:
            return _export_call(module, names, tensors, dynamic=False)
        except Exception as error:
            raise InputError(
                f"Cannot export {type(module).__name__} to ONNX: {_reason(error)}. Check that it runs on a batch "
                "of the data, or export it yourself with torch.onnx.export and give the file."
            ) from error


def _as_input(array: Any, module: torch.nn.Module) -> torch.Tensor:
    tensor = (
        array if isinstance(array, torch.Tensor) else torch.tensor(np.ascontiguousarray(array).reshape(array.shape))
    )
    weight = next((parameter for parameter in module.parameters() if parameter.is_floating_point()), torch.empty(0))
    return tensor.to(weight.device, weight.dtype if tensor.is_floating_point() else None)


def _export_call(
    module: torch.nn.Module, names: list[str] | None, tensors: list[torch.Tensor], dynamic: bool
) -> ir.Model:
    shapes: Any = torch.export.ShapesCollection()
    given_sizes = {len(tensor) for tensor in tensors if tensor.ndim}
    if dynamic:
        # torch.export takes a size of 1 for a constant.
        tensors = [torch.cat([tensor, tensor]) if tensor.shape[:1] == (1,) else tensor for tensor in tensors]
        for tensor in tensors:
            shapes[tensor] = {0: torch.export.Dim.AUTO} if tensor.ndim else None
    by_keyword = names is not None and set(names) <= set(inspect.signature(module.forward).parameters)
    args, kwargs = ((), dict(zip(names or (), tensors, strict=True))) if by_keyword else (tuple(tensors), {})
    program = torch.export.export(module, args, kwargs, dynamic_shapes=shapes if dynamic else None, strict=False)
    model = _export(program, input_names=names)
    leading = [value.shape[0] for value in model.graph.inputs if value.shape]
    if dynamic and any(isinstance(size, int) and size not in given_sizes for size in leading):
        raise ValueError("the module fixes a batch size of 1")
    _name_interface(model)
    return model


def _export(program: torch.export.ExportedProgram, **options: Any) -> ir.Model:
    exported = torch.onnx.export(program, dynamo=True, verbose=False, **options)
    assert exported is not None
    for value in all_values(exported.model):
        if value.shape is not None:  # A size that turned out to be fixed comes as a symbol such as "3".
            value.shape = ir.Shape([int(str(size)) if str(size).isdecimal() else size for size in value.shape])
    paths = module_paths(exported.model, program.state_dict.keys())
    # Stack traces would put this machine's paths into the model and its digest.
    model = ClearMetadataAndDocStringPass()(exported.model).model
    name_after_modules(model, paths)
    return model


def _name_interface(model: ir.Model) -> None:
    """Replace the tracer's names, such as `linear_3` and `s77`, with ones that a caller can rely on."""
    names = NameSource(model)
    for value in model.graph.outputs:
        if not value.is_graph_input():
            value.name = names.fresh("output")
    batch = {value.shape[0] for value in model.graph.inputs if value.shape and not isinstance(value.shape[0], int)}
    for value in all_values(model):
        if value.shape is not None:
            value.shape = ir.Shape(["batch" if size in batch else size for size in value.shape])


@contextlib.contextmanager
def _evaluating(module: torch.nn.Module) -> Iterator[None]:
    modes = {part: part.training for part in module.modules()}
    try:
        module.eval()
        yield
    finally:
        for part, training in modes.items():
            part.training = training


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    previous = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        sink = io.StringIO()
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stdout(sink),
            contextlib.redirect_stderr(sink),
        ):
            yield
    finally:
        logging.disable(previous)


def _reason(error: BaseException) -> str:
    """The exporter wraps the cause in pages of coloured advice."""
    while error.__cause__ is not None:
        error = error.__cause__
    lines = re.sub(r"\x1b\[[0-9;]*m", "", str(error)).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__
