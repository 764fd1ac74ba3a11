"""The encodings.json of a chat model: each layer's format, and the digests of the folder's files.

The scales and zero points are in the graph, where MatMulNBits reads them.
"""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from quantmill.chat.folder import ExportFolder
from quantmill.chat.layers import Layer
from quantmill.chat.packed import BlockFormat
from quantmill.graph.io.hub import companions
from quantmill.output_ownership import ENCODINGS, EXTRA_DIGESTS, holds_several_graphs, recorded_files
from quantmill.quantization.encodings_file import CHAT_ENCODINGS_FORMAT
from quantmill.storage import file_digest, json_digest, write_versioned_json

_OWN_KEYS = {"model.onnx": "model_sha256", "model.onnx.data": "data_sha256"}


def graph_files(folder: ExportFolder) -> list[Path]:
    files = (folder.path / f"{name}{suffix}" for name in folder.graphs for suffix in ("", ".data"))
    return [file for file in files if file.is_file()]


def describe(layers: Sequence[Layer], formats: Mapping[str, BlockFormat]) -> list[dict[str, Any]]:
    def entry(layer: Layer) -> dict[str, Any]:
        form = formats.get(layer.matrix.key)
        stored = {"bits": None, "block_size": None} if form is None else vars(form)
        return {"name": layer.name, "op_type": layer.node.op_type, "shape": list(layer.matrix.shape), **stored}

    return list(map(entry, layers))


def write_encodings(folder: ExportFolder, layers: list[dict[str, Any]], target: str) -> None:
    files = (*graph_files(folder), *companions(folder.path))
    digests = {file.relative_to(folder.path).as_posix(): file_digest(file) for file in files}
    content = {"layers": layers, "target": target, "plan_sha256": json_digest(layers)}
    own = {key: digests.pop(name, None) for name, key in _OWN_KEYS.items()}
    write_versioned_json(folder.path / ENCODINGS, CHAT_ENCODINGS_FORMAT, content | own | {EXTRA_DIGESTS: digests})


def is_chat_output(folder: Path) -> bool:
    with suppress(OSError, ValueError):  # The reader of plans says what is wrong with the file.
        return holds_several_graphs(folder) and "layers" in json.loads((folder / ENCODINGS).read_bytes())
    return False


def model_files(folder: Path) -> list[Path]:
    """Return all that the runtime opens, and encodings.json."""
    return [file for name in (*_OWN_KEYS, *recorded_files(folder), ENCODINGS) if (file := folder / name).is_file()]
