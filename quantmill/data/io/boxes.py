"""Labelled boxes, from COCO's JSON or from YOLO's text files."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml

from quantmill.data.io.folders import FileIndex, Listing
from quantmill.data.io.text_file import TextFile
from quantmill.data.source import Annotations, hash_arrays
from quantmill.errors import InputError, first_line
from quantmill.storage import json_digest

Size = Callable[[int], tuple[int, int]]  # The width and height of a photo, by its index.

_OVERSHOOT = 0.05  # Labelling tools let a box reach a little over the photo's edge.


class Boxes(NamedTuple):
    corners: np.ndarray  # Left, top, right and bottom, in the photo's pixels.
    classes: np.ndarray
    scores: np.ndarray  # Of labels: 0 for a crowd, which counts neither for nor against a detector.

    def where(self, kept: np.ndarray) -> "Boxes":
        return Boxes(*(part[kept] for part in self))


def read_coco(file: Path, listing: Listing, size: Size, warnings: list[str]) -> Annotations | None:
    """Return None if the file describes other photos."""
    try:
        content, index = json.loads(file.read_bytes()), FileIndex(listing.names)
        found = [(image, at) for image in content["images"] if (at := index.find(image["file_name"])) is not None]
        sizes = {at: tuple(round(float(image.get(side) or 0)) for side in ("width", "height")) for image, at in found}
        places = {image["id"]: at for image, at in found}
        rows: dict[int, list[list[float]]] = {at: [] for at in places.values()}
        for item in content["annotations"]:
            if item["image_id"] in places:
                left, top, width, height = np.asarray_chkfinite(list(map(float, item["bbox"])))
                box = [left, top, left + width, top + height]
                rows[places[item["image_id"]]].append(
                    [*box, int(item["category_id"]), not int(item.get("iscrowd") or 0)]
                )
        categories = {int(item["id"]): str(item.get("name", item["id"])) for item in content.get("categories", ())}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        cause = f"an entry lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise InputError(f"{file} is not COCO's JSON for detection ({cause}). Export the boxes again.") from error
    for at, stated in sizes.items():
        own = size(at)
        if all(stated) and stated not in (own, own[::-1]):
            raise InputError(
                f"{file} gives {listing.names[at]} a size of {stated[0]}x{stated[1]}, but it has {own[0]}x{own[1]}. "
                "Give the photos as they were labelled."
            )
    return _annotations(file, [file], rows, categories) if rows else None


def read_yolo(folder: Path, files: dict[int, Path], count: int, size: Size, warnings: list[str]) -> Annotations:
    """`files` has the label file of each photo, by index. A photo without one shows no object."""
    rows = {at: _yolo_rows(files[at], size(at), warnings) if at in files else [] for at in range(count)}
    names, named_in = _class_names(folder, warnings)
    return _annotations(folder, [*files.values(), *named_in], rows, names)


def _yolo_rows(file: Path, size: tuple[int, int], warnings: list[str]) -> list[list[float]]:
    rows = []
    for number, line in enumerate(TextFile(file, warnings).lines(), 1):
        if not line.strip():
            continue
        try:
            kind, *values = (float(word.replace(",", ".")) for word in line.split())
        except ValueError:
            kind, values = -1, []
        is_outline = len(values) >= 6 and not len(values) % 2
        shares = np.array(values if is_outline else values[:4])
        if kind < 0 or not kind.is_integer() or len(values) < 4 or not (abs(shares - 0.5) <= 0.5 + _OVERSHOOT).all():
            raise InputError(
                f"Line {number} of {file} is not a box of YOLO's. Give the class, then the centre's x and y, the width "
                "and the height, each from 0 to 1."
            )
        points = shares.reshape(-1, 2)
        ends = (points.min(0), points.max(0)) if is_outline else (points[0] - points[1] / 2, points[0] + points[1] / 2)
        rows.append([*(np.array(ends) * size).ravel(), kind, 1])
    return rows


def _class_names(folder: Path, warnings: list[str]) -> tuple[dict[int, str], list[Path]]:
    """Only for the report, so a file that cannot be read is passed over."""
    if (file := folder / "classes.txt").is_file():
        return dict(enumerate(line.strip() for line in TextFile(file, warnings).lines() if line.strip())), [file]
    for file in (above / name for above in (folder, *folder.parents[:2]) for name in ("data.yaml", "dataset.yaml")):
        try:
            names: Any = yaml.safe_load(file.read_bytes())["names"]
            items = names.items() if isinstance(names, dict) else enumerate(names)
            return {int(number): str(name) for number, name in items}, [file]
        except (OSError, LookupError, TypeError, ValueError, yaml.YAMLError):
            continue
    return {}, []


def _annotations(
    origin: Path, files: list[Path], rows: dict[int, list[list[float]]], categories: dict[int, str]
) -> Annotations:
    tables = {at: np.array(rows[at], np.float64).reshape(-1, 6) for at in sorted(rows)}
    boxes = {at: Boxes(table[:, :4], table[:, 4].astype(np.int64), table[:, 5]) for at, table in tables.items()}
    digest = json_digest([list(tables), hash_arrays(tables.values()).hex()])
    return Annotations("boxes", origin, boxes, digest, files, categories)
