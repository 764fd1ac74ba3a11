"""Tells quantmill's own outputs from the user's files of the same name, by their content."""

import json
import os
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
PARETO_PLOT = "pareto.png"
STAGING_PREFIX = ".partial-"
QNN_DIGESTS = "qnn_sha256"  # The key in encodings.json for the files in qnn/.
_MODEL_DIGESTS = {"model.onnx": "model_sha256", "model.onnx.data": "data_sha256"}
_SIZE_METRICS = {"float_size_mb", "size_mb", "size_ratio"}  # Every run measures these.
_PLOT_PIXELS = struct.pack(">II", 910, 585)


def require_own(folder: Path, names: Iterable[str]) -> None:
    """Refuse to go on if a file of one of these names is there, and is not as quantmill wrote it."""
    present = [name for name in names if os.path.lexists(folder / name)]
    if foreign := sorted(set(present) - set(own_files(folder, present))):
        raise InputError(
            f"output_dir {folder} holds {', '.join(foreign)}, which quantmill would replace and does not recognize "
            f"as its own output. Choose another output_dir, or move {'those files' if foreign[1:] else 'that file'}."
        )


def own_files(folder: Path, names: Iterable[str]) -> list[str]:
    files = [name for name in names if (folder / name).is_file()]
    # A run that was stopped between two renames has left the new model's digests in its staging folder.
    candidates = [folder / ENCODINGS, *folder.glob(f"{STAGING_PREFIX}*/{ENCODINGS}")] if files else []
    encodings = [content for content in map(_json, candidates) if _is_encodings(content)]
    own = []
    for name in files:
        with suppress(OSError, ValueError, RecursionError, yaml.YAMLError):
            own += [name] if _is_own(folder, name, encodings) else []
    return own


def _is_own(folder: Path, name: str, encodings: list[dict[str, Any]]) -> bool:
    file = folder / name
    if name == ENCODINGS:
        return _is_encodings(_json(file))
    if name == "config.yaml":
        return is_saved_config(yaml.safe_load(file.read_bytes()))
    if name == "metrics.json":
        return _json(file).keys() >= _SIZE_METRICS
    if name == "report.html":
        return b'<pre class="command" id="again">quantmill ' in file.read_bytes()
    if name == PARETO_PLOT:
        image = file.read_bytes()
        return image[16:24] == _PLOT_PIXELS and b"Software\0Matplotlib" in image
    if name in _MODEL_DIGESTS:
        digests = [content.get(_MODEL_DIGESTS[name]) for content in encodings]
    elif any(QNN_DIGESTS in content for content in encodings):
        digests = [content.get(QNN_DIGESTS, {}).get(name) for content in encodings]
    else:  # Release 0.1.0 recorded no digests for qnn/, and wrote it whenever the target's runtime was qnn.
        config = yaml.safe_load((folder / "config.yaml").read_bytes())
        return bool(encodings) and is_saved_config(config) and config["target"].get("runtime") == "qnn"
    return any(digests) and file_digest(file) in digests


def _is_encodings(content: dict[str, Any]) -> bool:
    return content.keys() >= {"format_version", "plan_sha256", "model_sha256"}


def _json(file: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, RecursionError):
        if file.is_file() and isinstance(content := json.loads(file.read_bytes()), dict):
            return content
    return {}
