"""A model as it is published: a checkpoint or an ONNX export with its configs, on disk or on the hub."""

import os
from dataclasses import dataclass
from pathlib import Path

from quantmill.errors import InputError
from quantmill.findings import some_of
from quantmill.graph.io import validation
from quantmill.graph.io.hub import COMPANIONS, companions, download_folder, read_config
from quantmill.settings.model_path import HUB_SCHEME, is_chat_config, is_model_folder
from quantmill.storage import file_digest, json_digest

ENCODER, MERGED = "encoder_model.onnx", "decoder_model_merged.onnx"
FIRST_STEP, CACHED_STEP = "decoder_model.onnx", "decoder_with_past_model.onnx"
WEIGHTS = "model*.safetensors", "model.safetensors.index.json"
_SINGLE = "model.onnx"
_PLACES = "", "onnx/"
_GENERATING = "ForConditionalGeneration", "MTModel", "EncoderDecoderModel", "ForSpeechToText", "WithLMHeadModel"


@dataclass(frozen=True)
class ModelFolder:
    path: Path
    graphs: tuple[str, ...]  # Relative to the folder, with an encoder first. A checkpoint has none.

    @property
    def generates(self) -> bool:
        """Whether it is an encoder and a decoder."""
        if self.graphs:
            return len(self.graphs) > 1
        return any(part in self.architecture for part in _GENERATING)

    @property
    def architecture(self) -> str:
        return str(next(iter(read_config(self.path / "config.json").get("architectures") or ()), ""))

    def graph(self, name: str) -> Path | None:
        return next((self.path / graph for graph in self.graphs if Path(graph).name == name), None)

    def weights(self) -> list[Path]:
        """Return the graphs with their external data, or the checkpoint's files."""
        if not self.graphs:
            return [file for pattern in WEIGHTS for file in sorted(self.path.glob(pattern))]
        graphs = [self.path / name for name in self.graphs]
        data = (validation.external_files(validation.checked_skeleton(graph).proto, graph) for graph in graphs)
        return list(dict.fromkeys([*graphs, *(file for files in data for file in files)]))

    def companions(self) -> dict[str, Path]:
        return {file.relative_to(self.path).as_posix(): file for file in companions(self.path)}

    def files(self) -> list[Path]:
        return [*self.weights(), *self.companions().values()]

    def digest(self, code: bool = False) -> str:
        files = [*self.files(), *(sorted(self.path.glob("*.py")) if code else ())]
        return json_digest({os.path.relpath(file, self.path): file_digest(file) for file in files})


def is_chat_model(location: object) -> bool:
    """For a model on the hub, this downloads its configs."""
    if not isinstance(location, str | os.PathLike) or not is_model_folder(location):
        return False
    name = os.fspath(location)
    return is_chat_config(download_folder(name) if name.startswith(HUB_SCHEME) else _local(name))


def open_folder(location: str, trust: bool = False) -> ModelFolder:
    """Find a model that is no chat model. An ONNX export is preferred to a checkpoint beside it."""
    path = _download(location, trust) if location.startswith(HUB_SCHEME) else _local(location)
    if graphs := _graphs(path, location, has_checkpoint := any(path.glob(WEIGHTS[0]))):
        return ModelFolder(path, graphs)
    if not has_checkpoint:
        raise InputError(
            f"{location} holds neither safetensors weights nor an ONNX export. Pickled weights can run code when "
            "loaded, so save those again with save_pretrained(). For a graph of another name, give the .onnx file."
        )
    if read_config(path / "config.json").get("quantization_config"):
        raise InputError(f"{location} is already quantized. Give the float model that it was made from.")
    return ModelFolder(path, ())


def _local(location: str) -> Path:
    return Path(os.path.expanduser(location)).absolute()  # noqa: PTH111 (pathlib raises on an unknown user)


def _download(uri: str, trust: bool) -> Path:
    """Repositories hold many variants, so only one float model is fetched."""
    for names in ((_SINGLE, ENCODER, MERGED), (FIRST_STEP, CACHED_STEP)):
        path = download_folder(uri, [*COMPANIONS, *(f"{place}{name}*" for place in _PLACES for name in names)])
        if any((path / place / name).is_file() for place in _PLACES for name in (_SINGLE, MERGED, FIRST_STEP)):
            return path
    return download_folder(uri, [*COMPANIONS, *WEIGHTS, *["*.py"] * trust])


def _graphs(path: Path, location: str, has_checkpoint: bool) -> tuple[str, ...]:
    for place in _PLACES:
        present = [
            place + name for name in (ENCODER, FIRST_STEP, CACHED_STEP, MERGED) if (path / place / name).is_file()
        ]
        if place + ENCODER in present and {place + FIRST_STEP, place + MERGED} & {*present}:
            return tuple(present)
        if (path / place / _SINGLE).is_file():
            return (place + _SINGLE,)
    others = [file.relative_to(path).as_posix() for place in _PLACES for file in sorted(path.glob(f"{place}*.onnx"))]
    if has_checkpoint or location.startswith(HUB_SCHEME):
        return ()
    if len(others) > 1:
        raise InputError(
            f"{location} holds several ONNX files ({some_of(others)}), and they are not an {ENCODER} with its decoder. "
            "Give one file as model.path, or the checkpoint that they were exported from."
        )
    return tuple(others)
