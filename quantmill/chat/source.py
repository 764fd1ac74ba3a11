"""Finds and checks a chat model: a checkpoint or an export folder, on disk or on the hub."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from quantmill.chat.feeds import Feeds
from quantmill.chat.folder import GENAI_CONFIG, ExportFolder
from quantmill.errors import InputError
from quantmill.graph.io import validation
from quantmill.graph.io.hub import COMPANIONS, OPTIMUM_GRAPHS, companions, download_folder, read_config
from quantmill.settings.model_path import HUB_SCHEME
from quantmill.storage import Stamps, file_digest, json_digest, stamps_of

_WEIGHTS, _INDEX = "model*.safetensors", "model.safetensors.index.json"
_USUAL_CONTEXT = 2048


@dataclass(frozen=True)
class ChatSource:
    folder: Path
    export: ExportFolder | None  # None for a checkpoint, which GenAI's builder has yet to export.
    digest: str  # Of the files, and of the versions of the packages that export and run them.
    stamps: Stamps
    size: int  # Of the weights and graphs, in bytes.
    context_length: int
    vocabulary: int | None


def open_chat(location: str, trust: bool) -> ChatSource:
    is_remote = location.startswith(HUB_SCHEME)
    folder = _download(location, trust) if is_remote else Path(os.path.expanduser(location)).absolute()  # noqa: PTH111
    checkpoint = sorted(folder.glob(_WEIGHTS)) if not (folder / GENAI_CONFIG).is_file() else []
    export = None if checkpoint else ExportFolder.find(folder)
    if export is None:
        _require_float(folder, location)
    if not (checkpoint or export):
        raise InputError(
            f"{location} holds neither safetensors weights nor an ONNX export of a decoder. Pickled weights can run "
            "code when loaded, so save those again with save_pretrained(). For any other model, give an .onnx file."
        )
    packages = _extra_versions(needs_builder=export is None) if export is None or export.is_genai else []
    weights = checkpoint if export is None else _graph_files(export)
    if not (folder / "tokenizer.json").is_file():
        raise InputError(f"{location} has no tokenizer.json. Save the model's tokenizer there with save_pretrained().")
    index = [file for file in [folder / _INDEX] if export is None and file.is_file()]
    files = [*weights, *index, *companions(folder), *(sorted(folder.glob("*.py")) if trust else ())]
    stamps = stamps_of(files)
    digest = json_digest([{file.relative_to(folder).as_posix(): file_digest(file) for file in files}, packages])
    config = read_config(folder / "config.json") | read_config(folder / GENAI_CONFIG).get("model", {})
    lengths = filter(None, map(config.get, ("context_length", "max_position_embeddings", "n_positions")))
    size = sum(file.stat().st_size for file in weights)
    return ChatSource(folder, export, digest, stamps, size, next(lengths, _USUAL_CONTEXT), config.get("vocab_size"))


def _download(uri: str, trust: bool) -> Path:
    """The small files come first, so that a model which would be refused is not downloaded whole."""
    folder = download_folder(uri)
    if (folder / GENAI_CONFIG).is_file():
        wanted: Sequence[str] = [f"{ExportFolder.at(folder).graphs[0]}*"]
    else:
        _require_float(folder, uri)
        if any(download_folder(uri, [*COMPANIONS, _WEIGHTS, _INDEX, *["*.py"] * trust]).glob(_WEIGHTS)):
            return folder
        wanted = [f"{prefix}{name}*" for prefix in ("", "onnx/") for name in OPTIMUM_GRAPHS]
    return download_folder(uri, wanted)


def _require_float(folder: Path, location: str) -> None:
    config = read_config(folder / "config.json")
    if config.get("quantization_config"):
        raise InputError(f"{location} is already quantized. Give the float model that it was made from.")


def _extra_versions(needs_builder: bool) -> list[str]:
    try:
        return [version(name) for name in ("onnxruntime-genai", *["transformers"] * needs_builder)]
    except PackageNotFoundError as error:
        raise InputError(
            f"This chat model needs {error.name}, which is not installed. In quantmill's folder, run "
            "`pip install '.[chat]'`."
        ) from error


def _graph_files(export: ExportFolder) -> list[Path]:
    files = []
    for graph in (export.path / name for name in export.graphs):
        validation.require_file(graph)
        proto = validation.read_proto(graph)
        validation.refuse_deep_nesting(proto, graph)
        validation.refuse_quantized(proto, graph)
        files += [graph, *validation.external_files(proto, graph)]
    for graph in (export.prompt_graph, export.step_graph):
        Feeds.of(export, graph)
    return list(dict.fromkeys(files))
