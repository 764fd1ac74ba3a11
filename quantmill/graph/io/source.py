"""Turns whatever the user calls a model into a checked, local ONNX file."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import torch

from quantmill.errors import InputError
from quantmill.graph.interface import Interface
from quantmill.graph.io import hub, protos, pytorch, validation
from quantmill.graph.io.writer import SINGLE_FILE_LIMIT, save_onnx
from quantmill.storage import Stamps, file_digest, json_digest, stamps_of


@dataclass(frozen=True)
class SourceModel:
    path: Path
    interface: Interface
    digest: str  # Covers the file and its external data.
    stamps: Stamps = field(default_factory=dict, compare=False)  # Of those files, from before they were hashed.


def open_model(
    model: str | Path | onnx.ModelProto | torch.nn.Module,
    *,
    trust: bool = False,
    workspace: Path,
    example: Mapping[str, np.ndarray] | Sequence[np.ndarray] | None = None,
) -> SourceModel:
    """Find, download or export the model. What has to be converted is written under `workspace`."""
    if isinstance(model, torch.nn.Module):
        path = _write_model(pytorch.export_module(model, example), workspace)
    elif isinstance(model, onnx.ModelProto):
        path = _write_proto(model, workspace)
    elif isinstance(model, str | os.PathLike):
        path = _locate(os.fspath(model))
        if path.suffix.lower() == ".pt2":
            path = _write_model(pytorch.convert_program(path, trust=trust), workspace)
    else:
        raise InputError(f"The model is a {type(model).__name__}. Give a path, an onnx.ModelProto or an nn.Module.")
    stamps = stamps_of([path])
    proto = validation.read_proto(path)
    validation.refuse_deep_nesting(proto, path)
    validation.refuse_quantized(proto, path)
    files = [path, *validation.external_files(proto, path)]
    stamps = stamps_of(files) | stamps
    return SourceModel(path, protos.interface_of(proto), json_digest([file_digest(file) for file in files]), stamps)


def _locate(name: str) -> Path:
    if name.startswith(("models:/", "runs:/")):
        raise InputError(
            f"{name} is an MLflow URI, which only the command line resolves. Download it with "
            "mlflow.artifacts.download_artifacts first, and give the path of its .onnx file."
        )
    if name.startswith(hub.SCHEME):
        return hub.download(name)
    if name.startswith(("http://", "https://", "s3://", "gs://")):
        raise InputError(f"{name} is a URL. Download the file and give its path, or use hf://owner/repo/file.onnx.")
    # Not resolved: external data lies beside the link, not beside its target.
    path = Path(os.path.expanduser(name)).absolute()  # noqa: PTH111 (pathlib raises on an unknown user)
    validation.require_file(path)
    return path


def _new_path(workspace: Path) -> Path:
    workspace.mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(prefix="source-", dir=workspace)).absolute() / "model.onnx"


def _write_model(model: ir.Model, workspace: Path) -> Path:
    path = _new_path(workspace)
    model.graph.sort()
    save_onnx(model, path)
    return path


def _write_proto(model: onnx.ModelProto, workspace: Path) -> Path:
    if protos.external_tensors(model):
        raise InputError("The ModelProto was loaded without its external data. Give the path of the .onnx file.")
    if not model.graph.output:
        raise InputError("The ModelProto has no graph with outputs. Give a whole model, as onnx.load returns it.")
    if sum(tensor.ByteSize() for tensor in model.graph.initializer) > SINGLE_FILE_LIMIT:
        return _write_model(ir.from_proto(model), workspace)
    path = _new_path(workspace)
    path.write_bytes(model.SerializeToString())
    return path
