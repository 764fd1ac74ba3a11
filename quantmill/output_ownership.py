"""Tells quantmill's own outputs from the user's files of the same name, by their content."""

import json
import os
import re
import struct
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from quantmill.errors import InputError
from quantmill.settings.saved_config import is_saved_config
from quantmill.storage import file_digest

ENCODINGS = "encodings.json"
ARRAYS = "encodings.safetensors"
ARRAYS_OWNER = "quantmill.model_sha256"  # The key in its metadata.
PARETO_PLOT = "pareto.png"
STAGING_PREFIX = ".partial-"
EXTRA_DIGESTS = "files_sha256"  # The key in encodings.json for a backend's extra files.
MODEL_NAME = "model_file"  # The key for the graph's path, where it mirrors another name than model.onnx.
# Release 0.1.0 recorded no digests for these, and wrote them whenever the target's runtime was qnn.
_UNRECORDED = ("qnn/model.onnx.data", "qnn/model.onnx", "qnn/encodings-0.6.1.json", "qnn/encodings-1.0.0.json")
_MODEL_DIGESTS = {"model.onnx": "model_sha256", "model.onnx.data": "data_sha256"}
_SIZE_METRICS = {"float_size_mb", "size_mb", "size_ratio"}  # Every run measures these.
_START_OF_HEADER = 256  # Safetensors writes the metadata first.
_PLOT_PIXELS = struct.pack(">II", 910, 585)


def require_own(folder: Path, names: Iterable[str]) -> None:
    """Refuse to go on if a file of one of these names is there, and is not as quantmill wrote it."""
    present = [name for name in names if os.path.lexists(folder / name)]
    if foreign := sorted(set(present) - set(own_files(folder, present))):
        raise InputError(
            f"output_dir {folder} holds {', '.join(foreign)}, which quantmill would replace and does not recognize "
            f"as its own output. Choose another output_dir, or move {'those files' if foreign[1:] else 'that file'}."
        )


def earlier_extra_files(folder: Path) -> list[str]:
    """Name the files that an earlier run's backend may have left in `folder`."""
    recorded = [content.get(EXTRA_DIGESTS) for content in _encodings(folder)]
    names = [name for digests in recorded if isinstance(digests, dict) for name in digests]
    return [*_UNRECORDED, *(name for name in names if is_in_subfolder(f"output/{name}") and not Path(name).anchor)]


def is_in_subfolder(name: str) -> bool:
    path = Path(name)
    return len(path.parts) > 1 and not path.anchor and ".." not in path.parts


def _encodings(folder: Path) -> list[dict[str, Any]]:
    """A run that was stopped between two renames has left the new model's digests in its staging folder."""
    candidates = [folder / ENCODINGS, *folder.glob(f"{STAGING_PREFIX}*/{ENCODINGS}")]
    return [content for content in map(_json, candidates) if _is_encodings(content)]


def own_files(folder: Path, names: Iterable[str]) -> list[str]:
    files = [name for name in names if (folder / name).is_file()]
    encodings = _encodings(folder) if files else []
    own = []
    for name in files:
        with suppress(OSError, ValueError, RecursionError, yaml.YAMLError):
            own += [name] if _is_own(folder, name, encodings) else []
    return own


def _is_own(folder: Path, name: str, encodings: list[dict[str, Any]]) -> bool:
    file = folder / name
    if name == ENCODINGS:
        return _is_encodings(_json(file))
    if name == ARRAYS:
        with file.open("rb") as opened:
            return ARRAYS_OWNER.encode() in opened.read(_START_OF_HEADER)
    if name == "config.yaml":
        return is_saved_config(yaml.safe_load(file.read_bytes()))
    if name == "metrics.json":
        return _json(file).keys() >= _SIZE_METRICS
    if name == "report.html":
        return b'<pre class="command" id="again">quantmill ' in file.read_bytes()
    if name == PARETO_PLOT:
        image = file.read_bytes()
        return image[16:24] == _PLOT_PIXELS and b"Software\0Matplotlib" in image
    digests = [content.get(EXTRA_DIGESTS, {}).get(name) for content in encodings]
    digests += [content.get(_MODEL_DIGESTS[name]) for content in encodings if name in _MODEL_DIGESTS]
    if any(digests) and file_digest(file) in digests:
        return True
    # The staged encodings.json of this very run says nothing of the released files that are there.
    if name not in _UNRECORDED or not _is_encodings(written := _json(folder / ENCODINGS)) or EXTRA_DIGESTS in written:
        return False
    config = yaml.safe_load((folder / "config.yaml").read_bytes())
    return is_saved_config(config) and config["target"].get("runtime") == "qnn"


def _is_encodings(content: dict[str, Any]) -> bool:
    return content.keys() >= {"format_version", "plan_sha256", "model_sha256"}


def _json(file: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, RecursionError):
        if file.is_file() and isinstance(content := json.loads(file.read_bytes()), dict):
            return content
    return {}


def holds_several_graphs(folder: Path) -> bool:
    """Whether it is the output of a chat model, or of an encoder and a decoder."""
    with suppress(OSError), (folder / ENCODINGS).open("rb") as file:
        return bool(re.search(rb'"format_version": ?3\b', file.read(_START_OF_HEADER)))  # The file may be large.
    return False


def recorded_files(folder: Path) -> list[str]:
    """Name the files of such an output, other than model.onnx and its data."""
    return list(_json(folder / ENCODINGS)[EXTRA_DIGESTS])


def graph_name(encodings: dict[str, Any]) -> str:
    """Return the path of the graph that these encodings belong to, within their folder."""
    name = encodings.get(MODEL_NAME)
    return (
        name if isinstance(name, str) and is_in_subfolder(f"output/{name}") and not Path(name).anchor else "model.onnx"
    )


def files_of_plan(encodings: Path) -> list[Path]:
    """Return all that exporting again may read."""
    graph = encodings.parent / graph_name(_json(encodings))
    return [encodings, graph, graph.with_name("model.onnx.data"), encodings.with_name(ARRAYS)]
