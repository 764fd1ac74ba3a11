"""Finds the boxes or the masks that belong to a folder of photos."""

import json
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from quantmill.data.io.boxes import Size, read_coco, read_yolo
from quantmill.data.io.folders import SPLIT_WORD, Listing, list_files, warn_of_unlabelled
from quantmill.data.source import Annotations
from quantmill.errors import InputError
from quantmill.settings.data import DataSettings
from quantmill.storage import file_digest, json_digest

if TYPE_CHECKING:
    from quantmill.data.readers import Request

_PHOTO_FOLDERS = ("images", "image", "imgs", "img", "jpegimages", "photos", "pictures", "frames")
_LABEL_FOLDERS = ("labels", "masks", "annotations", "Annotations", "SegmentationClass")
_MASK_FOLDERS = ("masks", "labels", "annotations", "segmentationclass")
_NAMES_TRIED = 20
_BYTES_SEARCHED = 1 << 29  # All of COCO's largest file. Other JSON nearby may be of any size.


def without_masks(listing: Listing, data: DataSettings) -> Listing:
    """In a folder with images/ and masks/, the masks are labels and no second class."""
    tops = {name.partition("/")[0].lower() for name in listing.names}
    if not ((data.discover or data.labels) and tops & {*_PHOTO_FOLDERS}):
        return listing
    return replace(
        listing, names=[name for name in listing.names if name.partition("/")[0].lower() not in _MASK_FOLDERS]
    )


def find_image_labels(listing: Listing, request: "Request", size: Size, warnings: list[str]) -> Annotations | None:
    """Labels that were named must be usable. Those that only lie beside the photos get a warning if they are not."""
    if request.settings.labels is not None:
        path = request.given_labels()
        found = _in_folder(path, _by_stem(path, listing), listing, size, warnings) if path.is_dir() else None
        if (found := found if path.is_dir() else read_coco(path, listing, size, warnings)) is None:
            raise InputError(
                f"{request.section}.labels is {path}, which names none of the photos in {listing.root}. Give COCO's "
                "JSON, or a folder with a .txt of YOLO's or a .png mask under each photo's name."
            )
    else:
        try:
            found = _beside(listing, size, warnings) if request.settings.discover else None
        except InputError as error:
            warnings.append(f"The labels are not used. {error}")
            return None
    warn_of_unlabelled(found, listing, warnings)
    return found


def _beside(listing: Listing, size: Size, warnings: list[str]) -> Annotations | None:
    for file in _coco_files(listing):
        if found := read_coco(file, listing, size, warnings):
            return found
    photos = [listing.root.absolute() / name for name in listing.names]
    for kind in (*_LABEL_FOLDERS, None):
        stems = {at: stem for at, photo in enumerate(photos) if (stem := _twin(photo, kind, listing.root.absolute()))}
        folder = Path(os.path.commonpath([stem.parent for stem in stems.values()])) if stems else None
        if folder and folder.is_dir() and (found := _in_folder(folder, stems, listing, size, warnings, kind is None)):
            return found
    return None


def _twin(photo: Path, kind: str | None, root: Path) -> Path | None:
    """Return the label's path without its suffix: with `kind` in place of images/, or else beside the photo."""
    folders = list(photo.parent.parts)
    places = [at for at, name in enumerate(folders) if name.lower() in _PHOTO_FOLDERS]
    if not (places or SPLIT_WORD.search(root.name)):  # Beside val/, labels/ may be another split's.
        places = [len(root.parts) - 1]
    if kind is not None:
        if not places:
            return None
        folders[places[-1]] = kind
    return Path(*folders, photo.stem)


def _by_stem(folder: Path, listing: Listing) -> dict[int, Path]:
    """Match each photo with the file whose path ends most like its own."""
    stems = {PurePosixPath(name).with_suffix("").as_posix() for name in list_files(folder)}
    found = {}
    for at, name in enumerate(listing.names):
        parts = PurePosixPath(name).with_suffix("").parts
        endings = ("/".join(parts[start:]) for start in range(len(parts)))
        found[at] = folder / next((ending for ending in endings if ending in stems), parts[-1])
    return found


def _in_folder(
    folder: Path, stems: dict[int, Path], listing: Listing, size: Size, warnings: list[str], has_photos: bool = False
) -> Annotations | None:
    def having(suffix: str) -> dict[int, Path]:
        return {at: file for at, stem in stems.items() if (file := Path(f"{stem}{suffix}")).is_file()}

    if texts := having(".txt"):
        return read_yolo(folder, texts, len(listing.names), size, warnings)
    if not has_photos and (masks := having(".png")):
        digest = json_digest([[at, file_digest(file)] for at, file in masks.items()])
        return Annotations("masks", folder, masks, digest, list(masks.values()))
    if having(".xml"):
        raise InputError(
            f"{folder} holds Pascal VOC's XML, which is not read. Convert it to COCO's JSON or YOLO's text."
        )
    return None


def _coco_files(listing: Listing) -> Iterator[Path]:
    """Yield the JSON files nearby that mention the photos, the likeliest first."""
    root = listing.root.absolute()
    folders = [root, root / "annotations", root.parent, *(above / "annotations" for above in root.parents[:2])]
    files = [file for folder in dict.fromkeys(folders) for file in sorted(folder.glob("*.json"))]
    step = max(len(listing.names) // _NAMES_TRIED, 1)
    names = [PurePosixPath(name).name for name in listing.names[::step]]
    spellings = [os.fsencode(text) for name in names for text in (name, json.dumps(name)[1:-1])]
    for file in sorted(files, key=lambda file: (root.name not in file.stem, "instances" not in file.stem)):
        # The photos of two splits often have the same names.
        own, its = ({word[:3].lower() for word in _split_words(text)} for text in (root.name, file.stem))
        if not (own and its and own != its and file.parent != root) and os.access(file, os.R_OK) and file.is_file():
            with file.open("rb") as opened:
                start = opened.read(_BYTES_SEARCHED)
            if b'"bbox"' in start and any(name in start for name in spellings):
                yield file


def _split_words(text: str) -> list[str]:
    return [found[1] for found in SPLIT_WORD.finditer(text)]
