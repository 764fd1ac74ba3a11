"""Turns a path, a Hugging Face URI, a ModelProto or an nn.Module into a validated, local ONNX file."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import torch

from quantmill.errors import InputError, first_line, suggest
from quantmill.graph.interface import Interface
from quantmill.graph.io import protos, pytorch, validation
from quantmill.graph.io.hub import COMPANIONS, download_folder, folder_at_commit, split_uri
from quantmill.graph.io.inline_weights import copy_with_external_data
from quantmill.graph.io.writer import SINGLE_FILE_LIMIT, save_onnx
from quantmill.settings.model_path import HUB_SCHEME, is_model_folder
from quantmill.storage import Stamps, file_digest, json_digest, stamps_of


@dataclass(frozen=True)
class SourceModel:
    path: Path
    interface: Interface
    digest: str  # Covers the file and its external data.
    stamps: Stamps = field(default_factory=dict, compare=False)  # Of those files, from before they were hashed.
    has_qdq: bool = False  # As a reference it then runs unoptimized, since integer kernels may saturate.
    mapped_copy: Path | None = field(default=None, compare=False)  # Of a large single file, with external data.

    @property
    def loaded_from(self) -> Path:
        """The file to read or run, which takes the least memory."""
        return self.mapped_copy or self.path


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
    skeleton = validation.checked_skeleton(path)
    proto, copy = skeleton.proto, None
    validation.refuse_deep_nesting(proto, path)
    validation.refuse_quantized(proto, path)
    files = [path, *validation.external_files(proto, path)]
    stamps = stamps_of(files) | stamps
    digest = json_digest([file_digest(file) for file in files])
    has_qdq = any(node.op_type in validation.QDQ_OPS for node in protos.all_nodes(proto))
    if skeleton.left_out and files == [path]:
        copy_with_external_data(path, skeleton, copy := _new_path(workspace))
    return SourceModel(path, protos.interface_of(proto), digest, stamps, has_qdq, copy)


def _locate(name: str) -> Path:
    if name.startswith(("models:/", "runs:/")):
        raise InputError(
            f"{name} is an MLflow URI, which only the command line resolves. Download it with "
            "mlflow.artifacts.download_artifacts first, and give the path of its .onnx file."
        )
    if name.startswith(HUB_SCHEME):
        return _download(name)
    if name.startswith(("http://", "https://", "s3://", "gs://")):
        raise InputError(f"{name} is a URL. Download the file and give its path, or use hf://owner/repo[/file.onnx].")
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


def at_hub_commit(uri: str | None) -> str | None:
    """Return an hf:// URI with the commit that its branch or tag is at now. Any other path is returned as it is."""
    if uri is None or not uri.startswith(HUB_SCHEME):
        return uri
    if is_model_folder(uri):
        return folder_at_commit(uri)
    path = _download(uri)
    repository, _, file = split_uri(uri)
    return f"hf://{repository}@{path.parents[len(file) - 1].name}/{'/'.join(file)}"


def _download(uri: str) -> Path:
    """Fetch the file, its external data and the configs beside it into the hub's cache, and return its path there."""
    parts = uri.removeprefix(HUB_SCHEME).strip("/").split("/")
    if len(parts) < 3 or ".." in parts:
        raise InputError(f"{uri} names no file. Write it as hf://owner/repo/path/file.onnx.")
    repository, _, revision = "/".join(parts[:2]).partition("@")
    if not parts[-1].lower().endswith((".onnx", ".pt2")):
        raise InputError(f"{uri} is not an .onnx file. Name one in that repository, or export the model to ONNX.")
    path = _fetch(repository, "/".join(parts[2:]), revision or None)
    if path.suffix.lower() == ".onnx":
        commit = path.parents[len(parts) - 3].name  # The weights must be of the same commit as the graph.
        for location in validation.external_locations(validation.read_proto(path), uri):
            _fetch(repository, "/".join([*parts[2:-1], Path(location).as_posix()]), commit)
        above = parts[2 : -2 if parts[-2] == "onnx" else -1]
        with suppress(InputError):  # Offline, the cache may hold the graph alone.
            download_folder("/".join([f"hf://{repository}@{commit}", *above]), [*COMPANIONS, "onnx/config.json"])
    return path


def _fetch(repository: str, file: str, revision: str | None) -> Path:
    try:
        import huggingface_hub
    except ImportError as error:
        raise InputError("hf:// models need one more package. Run `pip install huggingface_hub`.") from error
    try:
        return Path(huggingface_hub.hf_hub_download(repository, file, revision=revision))
    except Exception as error:  # The hub's errors have no common base, and vary with its HTTP client.
        if advice := _other_files(repository, file, revision):
            raise InputError(f"{repository} on Hugging Face has no file {file}. {advice}") from error
        advice = "Check the name, the network and, for a private model, HF_TOKEN."
        raise InputError(
            f"Cannot download {file} from {repository} on Hugging Face: {first_line(error)}. {advice}"
        ) from error


def _other_files(repository: str, file: str, revision: str | None) -> str:
    import huggingface_hub

    try:
        names = [name for name in huggingface_hub.list_repo_files(repository, revision=revision) if ".onnx" in name]
    except Exception:
        return ""
    return suggest(file, names) if names and file not in names else ""
