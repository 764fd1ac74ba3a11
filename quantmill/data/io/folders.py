"""The files of a folder as samples, with labels from labels.csv or class folders."""

import hashlib
import os
import re
import unicodedata
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from quantmill.data.io.columns import named_label
from quantmill.data.io.labels import Labels, encode_labels
from quantmill.data.io.numerals import is_number
from quantmill.data.io.table import FILE_NAMES, Table, open_table
from quantmill.data.source import Annotations, Sample, Source, counted, listed
from quantmill.progress import track
from quantmill.storage import file_digest, json_digest

LABEL_FILE = "labels.csv"
_SYSTEM_FILES = ("__macosx", "__pycache__", "@eadir", "thumbs.db", "desktop.ini")
_SPLIT = re.compile(r"train(ing)?|val(id|idation)?|test(ing)?|dev|eval(uation)?|calib(ration)?", re.IGNORECASE)
SPLIT_WORD = re.compile(rf"(?<![a-z])({_SPLIT.pattern})(?![a-z])", re.IGNORECASE)  # As in train2017 or dev-clean.


@dataclass(frozen=True)
class Listing:
    root: Path
    names: list[str]  # Relative and sorted, with forward slashes.
    is_folder: bool = True  # False for a file given alone, whose neighbours are not read.


class FileSource(Source):
    """The base of formats with one file for each sample."""

    warning: str  # The warning about files that `is_suspect` picks out, with {files} and {names} to fill in.

    def __init__(self, listing: Listing, label_column: Any, transform: object) -> None:
        """Check and hash every file. The `repr` of `transform` must cover all that affects the values."""
        super().__init__()
        kept, labels = label_files(listing, label_column, self.warnings)
        self._root, self._names = listing.root, [listing.names[index] for index in kept]
        self._labels = None if labels is None else labels.values
        self.has_labels, self.classes = labels is not None, labels.classes if labels else ()
        self._hashes: list[bytes] = []
        suspect = []
        for name in track(self._names, "Reading the data", len(self._names)):
            if self.is_suspect(self._root / name):
                suspect.append(name)
            self._hashes.append(bytes.fromhex(file_digest(self._root / name)))
        if suspect:
            files = f"{counted(len(suspect), 'file')} in {self._root}"
            self.warnings.append(self.warning.format(files=files, names=listed(suspect)))
        truth = b"" if labels is None else labels.values.tobytes() + str(len(labels.classes)).encode()
        self.digest = hashlib.sha256(repr(transform).encode() + b"".join(self._hashes) + truth).hexdigest()

    @property
    def listing(self) -> Listing:
        return Listing(self._root, self._names)

    def annotate(self, annotations: Annotations | None) -> None:
        if annotations is None:
            return
        self.annotations, self.digest = annotations, json_digest([self.digest, annotations.digest])
        self.settings_used |= {"labels"}

    @abstractmethod
    def is_suspect(self, path: Path) -> bool:
        """Refuse a file that cannot be used, and return whether a usable one gets `warning`."""

    @abstractmethod
    def load(self, path: Path) -> dict[str, np.ndarray]: ...

    def __len__(self) -> int:
        return len(self._names)

    def stored(self, index: int) -> Sample:
        return Sample(self.load(self._root / self._names[index]), self.label(index))

    def label(self, index: int) -> np.ndarray | None:
        return None if self._labels is None else self._labels[index, ...]

    def name(self, index: int) -> str:
        return self._names[index]

    def fingerprint(self, index: int) -> bytes:
        return self._hashes[index]


def list_files(root: Path) -> Iterator[str]:
    """Yield every file below `root` but hidden ones, following links but not cycles.

    The order decides the split, and `os.walk` has another: it puts files before folders.
    """

    def walk(folder: Path, prefix: str, above: frozenset[Path]) -> Iterator[str]:
        if folder.resolve() in above:
            return
        with os.scandir(folder) as entries:
            found = sorted((entry.name, entry.is_dir(), entry.is_file() or entry.is_symlink()) for entry in entries)
        for name, is_folder, is_file in found:
            if name.startswith(".") or name.lower() in _SYSTEM_FILES:
                continue
            if is_folder:
                yield from walk(folder / name, f"{prefix}{name}/", above | {folder.resolve()})
            elif is_file:
                yield prefix + name

    return walk(root, "", frozenset())


def label_files(listing: Listing, column: str | int | None, warnings: list[str]) -> tuple[list[int], Labels | None]:
    """Return the indices of the files to use, and their labels. `column` is `data.label_column`."""
    everything = list(range(len(listing.names)))
    if not listing.is_folder:
        return everything, None
    for path in sorted(listing.root.iterdir()):
        if path.name.lower() == LABEL_FILE:
            return _from_table(listing, open_table(path, warnings, [column]), column, warnings) or (everything, None)
    paths = _below_splits(listing, warnings)
    folders = [path[0] for path in paths if path]
    classes = sorted(set(folders))
    if len(classes) < 2:
        return everything, None
    if loose := [name for name, path in zip(listing.names, paths, strict=True) if not path]:
        warnings.append(
            f"The folders in {listing.root} are not taken for classes, because of {counted(len(loose), 'file')} "
            f"outside them: {listed(loose)}."
        )
        return everything, None
    if all(name.isdecimal() and len(name) < 10 for name in classes):
        return everything, Labels(np.array([int(name) for name in folders], dtype=np.int64))
    return everything, Labels(np.searchsorted(classes, folders).astype(np.int64), tuple(classes))


def warn_of_unlabelled(annotations: Annotations | None, listing: Listing, warnings: list[str]) -> None:
    if annotations and (names := [name for at, name in enumerate(listing.names) if at not in annotations.by_index]):
        warnings.append(
            f"{annotations.origin} has no labels for {counted(len(names), 'file')}, which the score leaves out: "
            f"{listed(names)}."
        )


def _below_splits(listing: Listing, warnings: list[str]) -> list[list[str]]:
    """Return the folders above each file, less those such as train/ and val/, which divide a set and name no class."""
    paths = [name.split("/")[:-1] for name in listing.names]
    for depth in range(max(map(len, paths))):
        level = sorted({path[depth] for path in paths if len(path) > depth})
        if _are_splits(level):
            if len(level) > 1:
                warnings.append(
                    f"The folders {listed(level)} in {listing.root} are read as one set, and are not classes. "
                    "To keep them apart, point data.path at one and eval.path at another."
                )
            return [path[depth + 1 :] for path in paths]
        if len(level) > 1:
            break
    return paths


def _are_splits(folders: list[str]) -> bool:
    """One such word among other names is a class: train beside bus, or freight_train beside bullet_train."""
    words = [found[1].lower() for name in folders if (found := SPLIT_WORD.search(name))]
    all_named_so = len(words) == len(folders) and (len(set(words)) > 1 or len(folders) == 1)
    return all_named_so or sum(bool(_SPLIT.fullmatch(name)) for name in folders) > 1


def _from_table(listing: Listing, table: Table, column: Any, warnings: list[str]) -> tuple[list[int], Labels] | None:
    finder = FileIndex(listing.names)
    head = table.head()
    hits = [sum(finder.find(cells[place]) is not None for cells in head) for place in range(len(table.names))]
    named = table.find(FILE_NAMES)
    file_column = named if named is not None and (hits[named] or not any(hits)) else int(np.argmax(hits))
    label_column = _label_column(table, column, file_column, warnings)
    if label_column is None:
        warnings.append(f"{table.path} is not used: its label column is unclear. Name it in data.label_column.")
        return None
    cells: dict[int, tuple[str, str]] = {}
    absent = []
    for line, row in table.rows():
        index = finder.find(row[file_column])
        if index is None:
            absent.append(f"'{row[file_column]}' on line {line}")
        elif cells.setdefault(index, (table.where(line, label_column), row[label_column]))[1] != row[label_column]:
            warnings.append(f"{table.path} is not used: line {line} gives '{row[file_column]}' a second label.")
            return None
    if absent:
        warnings.append(f"{table.path} names {counted(len(absent), 'file')} not in the folder, such as {absent[0]}.")
    if not cells:
        warnings.append(f"{table.path} is not used: it lists none of the files beside it.")
        return None
    kept = sorted(cells)
    labels = encode_labels((cells[index] for index in kept), table.decimal([label_column]), warnings)
    if labels is None:
        return None
    if unlisted := [name for index, name in enumerate(listing.names) if index not in cells]:
        warnings.append(f"Left out {counted(len(unlisted), 'file')} not in {table.path}: {listed(unlisted)}.")
    return kept, labels


def _label_column(table: Table, column: Any, file_column: int, warnings: list[str]) -> int | None:
    if column is not None:
        return table.column("data.label_column", column)
    if (named := named_label(table, warnings)) is not None:
        return named
    others = table.others(file_column) or [place for place in range(len(table.names)) if place != file_column]
    if len(others) > 1:
        head = table.head()
        others = [place for place in others if all(is_number(cells[place]) for cells in head)]
    return others[0] if len(others) == 1 else None


class FileIndex:
    """Finds a file by its path or, where that is unambiguous, in another letter case, folder or without its suffix."""

    def __init__(self, names: list[str]) -> None:
        self._places = {name: index for index, name in enumerate(names)}
        uses = Counter(key for name in names for key in set(self._keys(name, stem=True)))
        self._loose = {
            key: at for at, name in enumerate(names) for key in self._keys(name, stem=True) if uses[key] == 1
        }
        self._stems = {name.rpartition(".")[0]: index for index, name in enumerate(names)}

    def find_stem(self, path: str) -> int | None:
        """Find a file by its path without the suffix."""
        return self._stems[path] if path in self._stems else self.find(path)

    def find(self, cell: str) -> int | None:
        if cell in self._places:
            return self._places[cell]
        return next((self._loose[key] for key in self._keys(cell) if key in self._loose), None)

    @staticmethod
    def _keys(name: str, stem: bool = False) -> list[str]:
        path = PurePosixPath(unicodedata.normalize("NFKC", name).casefold().replace("\\", "/"))
        return ["/".join(path.parts[at:]) for at in range(len(path.parts))] + ([path.stem] if stem else [])
