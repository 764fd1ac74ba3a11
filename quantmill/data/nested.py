"""Maps and lists of arrays, such as a detector's targets: as one label, and as bytes without pickle."""

import io
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np


def mapped(change: Callable[[Any], Any], nested: Any) -> Any:
    """Return the same maps and lists, with each leaf changed."""
    if isinstance(nested, Mapping):
        return {name: mapped(change, value) for name, value in nested.items()}
    return [mapped(change, item) for item in nested] if isinstance(nested, list | tuple) else change(nested)


def boxed(items: Sequence[Any]) -> np.ndarray:
    """Return an array with one object for each item. NumPy alone would look inside them."""
    return np.fromiter(items, dtype=object, count=len(items))


def to_bytes(nested: Any) -> bytes:
    """The leaves are arrays or None. Objects in an array are taken for text."""
    arrays: list[np.ndarray] = []

    def numbered(leaf: np.ndarray | None) -> int | None:
        if leaf is None:
            return None
        arrays.append(leaf.astype(str) if leaf.dtype == object else leaf)
        return len(arrays) - 1

    layout = json.dumps(mapped(numbered, nested))
    np.savez(buffer := io.BytesIO(), np.frombuffer(layout.encode(), np.uint8), *arrays)
    return buffer.getvalue()


def from_bytes(content: bytes) -> Any:
    layout, *arrays = np.load(io.BytesIO(content)).values()
    return mapped(lambda number: None if number is None else arrays[number], json.loads(layout.tobytes()))
