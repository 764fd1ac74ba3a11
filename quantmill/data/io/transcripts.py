"""Finds the transcripts of a folder of recordings: in a table, in lines of a name and its text, or a file for each."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from quantmill.data.io.folders import FileIndex, Listing, list_files, warn_of_unlabelled
from quantmill.data.io.numerals import is_number
from quantmill.data.io.table import open_table
from quantmill.data.io.text_file import TextFile
from quantmill.data.source import Annotations
from quantmill.errors import InputError
from quantmill.storage import json_digest

if TYPE_CHECKING:
    from quantmill.data.readers import Request

_TEXTS, _TABLES = (".txt", ".lab"), (".csv", ".tsv", ".jsonl")
_COLUMNS = ("text", "transcript", "transcription", "sentence", "normalizedtext", "label")
_ABOVE = re.compile(r"(metadata|transcript\w*|manifest|validated|text)(\.\w+)?", re.IGNORECASE)
_NAME_AND_TEXT = re.compile(r"([^\s|]+)[\s|]+(?:.*\|)?(.*)")  # LJSpeech has the normalized text last.


def find_transcripts(listing: Listing, request: "Request", in_tables: bool, warnings: list[str]) -> Annotations | None:
    """Without `in_tables`, only text files are looked at, as a table more likely holds classes."""
    is_given = request.settings.labels is not None
    if not (is_given or request.settings.discover):
        return None
    files = _all_in(request.given_labels()) if is_given else _nearby(listing)
    texts, used, index = dict[int, str](), [], FileIndex(listing.names)
    for file in files:
        try:
            column, root = request.settings.label_column, listing.root
            is_table = file.suffix.lower() in _TABLES and not _has_bars(file)
            if not is_table or in_tables or is_given:
                found = dict(_rows(file, index, column, warnings) if is_table else _lines(file, index, root, warnings))
                used += [file] if found.keys() - texts.keys() else []
                texts = found | texts
        except InputError as error:
            if is_given:
                raise
            warnings.append(f"No transcripts were taken from {file}. {error}")
    if is_given and not texts:
        raise InputError(
            f"{request.section}.labels is {request.settings.labels}, which names none of the recordings in "
            f"{listing.root}. Give a table of file names and texts, or a .txt under each recording's name."
        )
    origin = used[0] if len(used) == 1 else request.given_labels() if is_given else listing.root
    transcripts = Annotations("text", origin, texts, json_digest(sorted(texts.items())), used) if texts else None
    warn_of_unlabelled(transcripts, listing, warnings)
    return transcripts


def _all_in(path: Path) -> list[Path]:
    files = [path / name for name in list_files(path)] if path.is_dir() else [path]
    return [file for file in files if file == path or file.suffix.lower() in _TEXTS + _TABLES or file.name == "text"]


def _nearby(listing: Listing) -> list[Path]:
    if not listing.is_folder:
        return [file for file in [(listing.root / listing.names[0]).with_suffix(".txt")] if file.is_file()]
    above = (file for file in sorted(listing.root.absolute().parent.glob("*")) if _ABOVE.fullmatch(file.name))
    return _all_in(listing.root) or [file for file in above if file.is_file()]


def _has_bars(file: Path) -> bool:
    """Such a file has no quoting, whatever its suffix says."""
    return bool(re.match(r"[^\s,;|]+\|", next(TextFile(file, []).lines(), "")))


def _lines(file: Path, index: FileIndex, root: Path, warnings: list[str]) -> Iterator[tuple[int, str]]:
    lines = [line.strip() for line in TextFile(file, warnings).lines() if line.strip()]
    own = file.relative_to(root) if file.is_relative_to(root) else Path(file.name)
    if (at := index.find_stem(own.with_suffix("").as_posix())) is not None:
        yield at, " ".join(lines)
        return
    for found in filter(None, map(_NAME_AND_TEXT.fullmatch, lines)):
        if (at := index.find(found[1])) is not None:
            yield at, found[2]


def _rows(file: Path, index: FileIndex, column: str | int | None, warnings: list[str]) -> Iterator[tuple[int, str]]:
    table = open_table(file, warnings, [column, *_COLUMNS])
    rows = [["" if cell is None else str(cell) for cell in cells] for _, cells in table.rows()]
    hits = [sum(index.find(row[place]) is not None for row in rows) for place in range(len(table.names))]
    if not any(hits):
        return
    named = hits.index(max(hits))
    text = table.find(_COLUMNS) if column is None else table.column("data.label_column", column)
    if text is None:
        words = [at for at in table.others(named) if not all(is_number(row[at]) for row in rows)]
        if len(words) != 1:
            raise InputError("It is unclear which column holds them. Name it in data.label_column.")
        text = words[0]
    yield from ((at, row[text].strip()) for row in rows if (at := index.find(row[named])) is not None)
