"""Writes and reads the scales and zero points of encodings.json. If they are many, a file beside it holds them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from quantmill.errors import InputError, first_line
from quantmill.output_ownership import ARRAYS, ARRAYS_OWNER, ENCODINGS
from quantmill.storage import write_versioned_json

ENCODINGS_FORMAT = 2  # It only adds references, `float16_values` and `packed`, so a file without those still says 1.
CHAT_ENCODINGS_FORMAT = 3  # It has `layers`, and no plan.
_MAX_NUMBERS = 250_000  # About 3 MB of text.
_MIN_MOVED = 256
_REFERENCE = "array"


def write_encodings_file(content: dict[str, Any], folder: Path) -> None:
    """`content` holds its scales and zero points as arrays, which are replaced in place."""
    places, arrays = list(_places(content)), dict[str, np.ndarray]()
    has_many = sum(np.size(holder[key]) for holder, key, _ in places) > _MAX_NUMBERS
    for holder, key, name in places:
        array = np.asarray(holder[key])
        if has_many and array.size >= _MIN_MOVED:
            arrays[name] = np.ascontiguousarray(array if key == "scale" else _narrowed(array))
            holder[key] = {_REFERENCE: name}
        else:
            holder[key] = array.tolist()
    if arrays:
        save_file(arrays, folder / ARRAYS, {ARRAYS_OWNER: content.get("model_sha256", "")})
    is_new = arrays or any(parts.keys() & {"float16_values", "packed"} for parts in content.get("stored", {}).values())
    write_versioned_json(folder / ENCODINGS, ENCODINGS_FORMAT if is_new else 1, content)


def resolve_arrays(content: dict[str, Any], folder: Path) -> None:
    """Replace each reference by its array."""
    places = [(holder, key) for holder, key, _ in _places(content) if isinstance(holder[key], dict)]
    if not places:
        return
    remedy, owner = f"Put the {ARRAYS} of the same run beside {ENCODINGS}.", content.get("model_sha256", "")
    try:
        with safe_open(folder / ARRAYS, "numpy") as file:
            if (file.metadata() or {}).get(ARRAYS_OWNER, owner) != owner:  # An edit may have dropped it.
                raise InputError(f"{folder / ARRAYS} holds the scales of another model. {remedy}")
            for holder, key in places:
                holder[key] = file.get_tensor(holder[key][_REFERENCE])
    except (OSError, SafetensorError) as error:
        raise InputError(f"The scales in {folder / ARRAYS} cannot be read: {first_line(error)}. {remedy}") from error


def _places(content: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str, str]]:
    """Yield the map and the key of each scale and zero point, and its name as an array."""
    for port in (port for item in content["quantized"] for port in (*item["inputs"], *item["outputs"])):
        yield from ((port, key, f"{port['id']}:{key}") for key in ("scale", "offset") if key in port)
    stored = content.get("code_offsets", {})
    yield from ((stored, name, f"{name}:code_offset") for name in stored)


def _narrowed(zero_points: np.ndarray) -> np.ndarray:
    return zero_points.astype(np.result_type(*map(np.min_scalar_type, (zero_points.min(), zero_points.max()))))
