"""Texts and their labels, from plain files, tables or a list of strings."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from quantmill.data.readers.columns import columns_of, named_label
from quantmill.data.readers.folders import Listing
from quantmill.data.readers.labels import Labels, column_labels
from quantmill.data.readers.numerals import is_number
from quantmill.data.readers.tables import LABEL_NAMES, Table
from quantmill.data.readers.textfiles import TextFile
from quantmill.data.source import Columns, counted, listed, no_samples
from quantmill.errors import InputError
from quantmill.settings.data import DataSettings

_USUAL_COLUMNS = (("sentence1", "sentence2"), ("text1", "text2"), ("premise", "hypothesis"), ("text",), ("sentence",))


@dataclass(frozen=True)
class Corpus:
    rows: Callable[[], Iterator[list[str]]]  # One text each, or a pair.
    stream: Callable[[], Iterator[str]]  # The same as running text.
    labels: Labels | None = None
    origin: str = ""  # Which columns were read.
    columns: Columns | None = None  # Their names, for a pair.


def from_strings(texts: list[str]) -> Corpus:
    return Corpus(lambda: ([text.strip()] for text in texts if text.strip()), lambda: (text + "\n" for text in texts))


def from_text_files(listing: Listing, warnings: list[str]) -> Corpus:
    files = [TextFile(listing.root / name, warnings) for name in listing.names]
    return Corpus(
        lambda: ([line.strip()] for file in files for line in file.lines() if line.strip()),
        lambda: (piece for file in files for piece in file.lines(in_pieces=True)),
    )


def from_table(table: Table, data: DataSettings, warnings: list[str]) -> Corpus:
    columns, label = _columns(table, data, warnings)

    def filled() -> Iterator[tuple[int, list[Any]]]:
        return ((number, cells) for number, cells in table.rows() if all(_text(cells[at]) for at in columns))

    def rows() -> Iterator[list[str]]:
        return ([_text(cells[at]) for at in columns] for _, cells in filled())

    empty = []
    for number, cells in table.rows():
        for at in columns:
            if isinstance(cells[at], list | dict | bytes):
                raise InputError(f"The value of {table.where(number, at)} is not text. Check data.columns.")
        if not all(_text(cells[at]) for at in columns):
            empty.append(f"{table.unit} {number}")
    if empty:
        warnings.append(f"Left out {counted(len(empty), 'row')} of {table.path} with no text: {listed(empty)}.")
    labels = None if label is None else column_labels(table, label, filled(), warnings)
    origin = " from " + " and ".join(f"column '{table.names[at]}'" for at in columns)
    if labels is not None and label is not None:
        origin += f" with labels from '{table.names[label]}'"
    return Corpus(
        rows, lambda: (text + "\n" for row in rows() for text in row), labels, origin, columns_of(table, columns, label)
    )


def _text(cell: Any) -> str:
    return "" if cell is None else str(cell).strip()


def _columns(table: Table, data: DataSettings, warnings: list[str]) -> tuple[list[int], int | None]:
    """Return the places of the text, or of a pair of texts, and of the label."""
    head = table.head()
    if not head:
        raise no_samples(table.path)

    def most(place: int, test: Callable[[Any], bool]) -> bool:
        return 2 * sum(test(cells[place]) for cells in head) > len(head)

    label = None if data.label_column is None else table.column("data.label_column", data.label_column)
    if data.columns is not None:
        columns = [table.column("data.columns", column) for column in data.columns]
    else:
        usual = ([at for key in keys if (at := table.find([key])) is not None] for keys in _USUAL_COLUMNS)
        named = next((found for found, keys in zip(usual, _USUAL_COLUMNS, strict=True) if len(found) == len(keys)), [])
        free = table.others(label, table.find(LABEL_NAMES))
        words = [at for at in free if most(at, lambda cell: isinstance(cell, str) and not is_number(cell))]
        columns = named or [at for at in words if most(at, lambda cell: " " in _text(cell))] or words
    if len(columns) not in (1, 2):
        raise InputError(
            f"Which columns of {table.path} hold the text? Name one, or a pair, in data.columns: "
            f"it has {', '.join(table.names[:20])}."
        )
    if label is None and (label := named_label(table, warnings)) is None:
        left = table.others(*columns)
        left = [at for at in left if most(at, is_number)] or left
        label = left[0] if len(left) == 1 else None
    return columns, None if label in columns else label
