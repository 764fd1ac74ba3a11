"""CSV, TSV and numbers between spaces. `csv` parses them; this finds the delimiter, the header and the first row.

`csv.Sniffer` splits 1,5;2,5 at the commas and fails on a title row, and pyarrow must be told the layout.
"""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import chain, islice, pairwise
from typing import Any

from quantmill.data.io.numerals import is_number
from quantmill.data.io.text_file import MAX_LINE_LENGTH, TextFile
from quantmill.errors import InputError

Row = tuple[int, list[str]]  # The line's number, and its cells.

_DELIMITERS = "\t;|,"  # Between equals the first wins: commas also occur in numbers and prose.
_TOTALS = ("total", "totals", "grand total", "sum")
_WRAPPING = re.compile(r"sep=.?|```\w*", re.IGNORECASE)  # Excel's hint, and the fence round a pasted table.
_ROWS_SNIFFED = 200
_CELLS_SNIFFED = 32
_MAX_TITLE_ROWS = 20


def name_key(name: str) -> str:
    """Return a column's name without its letter case, spaces and separators."""
    return re.sub(r"[\s_-]+", "", name).casefold()


class Delimited:
    def __init__(self, file: TextFile, known_names: Collection[str]) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))
        self._file = file
        self._spaced_width = _spaced_width(file)
        self._delimiter = " " if self._spaced_width else self._find_delimiter(known_names)
        # Most TSV files know no quoting, and a quotation mark in them is just text.
        self._quoted = self._delimiter != "\t" or self._has_valid_quoting()
        head = list(islice(self._parse(self._delimiter, self._quoted), _ROWS_SNIFFED))
        if not head:
            raise InputError(f"{file.path} is empty. Give a file with one row for each sample.")
        self._header, self._first_line = _find_header(head, known_names)
        body = [cells for line, cells in head if line >= self._first_line]
        self.width = _used(self._header) if self._header else _usual_width(body)
        self.names = self._header[: self.width] if self._header else None
        if self.names:
            self.names[0] = self.names[0].removeprefix("# ")  # As numpy.savetxt marks a header.

    def rows(self) -> Iterator[Row]:
        end: Row = (0, [])
        for (line, cells), following in pairwise(chain(self._parse(self._delimiter, self._quoted), [end])):
            is_total = following is end and cells[0].casefold().rstrip(":") in _TOTALS
            if line < self._first_line or cells == self._header or is_total:
                continue
            if _used(cells) > self.width:
                raise InputError(
                    f"Line {line} of {self._file.path} has {_used(cells)} cells where the table has {self.width}. "
                    f"Put cells that hold {self._delimiter!r} in double quotes, or remove the line."
                )
            yield line, (cells + [""] * self.width)[: self.width]

    def _parse(self, delimiter: str, quoted: bool, strict: bool = True) -> Iterator[Row]:
        lines = (line.rstrip(" \n") + "\n" for line in self._file.lines())
        if delimiter == " ":
            lines = (_single_spaced(line, self._spaced_width) for line in lines)
        quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
        padded = re.compile(f'" +(?={re.escape(delimiter)})')
        lines = (padded.sub('"', line) if quoted and line.count('"') == 2 else line for line in lines)
        reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=strict)
        line = 1
        try:
            for row in reader:
                cells = [cell.strip() for cell in row]
                if any(cells) and not (_used(cells) == 1 and _WRAPPING.fullmatch(cells[0])):
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise InputError(
                f"Line {line} of {self._file.path} has a stray or unclosed quotation mark ({error}). "
                'Put the cell in double quotes, and write a quotation mark inside it as "".'
            ) from error

    def _find_delimiter(self, known_names: Collection[str]) -> str:
        """Return the delimiter that splits most rows alike, or a control character, for a single column."""
        agreement = {}
        for delimiter in _DELIMITERS:
            rows = [cells for _, cells in islice(self._parse(delimiter, delimiter != "\t", False), _ROWS_SNIFFED)]
            names = [cells for cells in rows[:_MAX_TITLE_ROWS] if _is_known_header(cells, known_names)]
            if any(len(cells) > 1 for cells in names):
                return delimiter
            widths = Counter(len(cells) for cells in rows if len(cells) > 1)
            agreement[delimiter] = max(widths.values()) / len(rows) if widths and not names else 0
        best = max(agreement, key=agreement.__getitem__)
        return best if agreement[best] > 0.5 else "\x1f"

    def _has_valid_quoting(self) -> bool:
        try:
            # A cell that swallows both a line end and a tab is two stray marks, not one quotation.
            return not any("\n" in cell and "\t" in cell for _, cells in self._parse("\t", True) for cell in cells)
        except InputError:
            return False


def _spaced_width(file: TextFile) -> int:
    """Return the number of columns if the file is numbers between spaces, as numpy.savetxt writes it; otherwise 0."""
    lines = [line for line in islice(file.lines(), _ROWS_SNIFFED) if line.strip() and not _is_comment(line)]
    rows = [
        line
        for line in lines
        if " " in line.strip() and "\t" not in line and all(map(_is_bare_number, line.split()[:_CELLS_SNIFFED]))
    ]
    # A single column may have spaces too, between groups of digits.
    if 2 * len(rows) <= len(lines) or all(map(is_number, rows)):
        return 0
    return Counter(len(line.split()) for line in rows).most_common(1)[0][0]


def _is_bare_number(word: str) -> bool:
    return not word.endswith(",") and (is_number(word) or word.lower().lstrip("+-") in ("nan", "inf"))


def _is_comment(line: str) -> bool:
    return line.lstrip().startswith("#")


def _single_spaced(line: str, width: int) -> str:
    """A comment is dropped, unless it has a name for each column."""
    words = line.lstrip().removeprefix("#").split()
    is_remark = _is_comment(line) and (len(words) != width or any(map(is_number, words)))
    return "\n" if is_remark else " ".join(words) + "\n"


def _used(cells: list[str]) -> int:
    return max((place + 1 for place, cell in enumerate(cells) if cell), default=0)


def _usual_width(rows: list[list[str]]) -> int:
    return Counter(_used(cells) for cells in reversed(rows)).most_common(1)[0][0]


def _is_known_header(cells: list[str], known_names: Collection[str]) -> bool:
    return any(name_key(cell) in known_names for cell in cells) and not any(map(is_number, cells[:1] + cells[-1:]))


def _find_header(head: list[Row], known_names: Collection[str]) -> tuple[list[str] | None, int]:
    """Return the header if there is one, and the line of the first row of data. Titles above are passed over."""
    width = _usual_width([cells for _, cells in head])
    full = [(line, cells) for line, cells in head if _used(cells) >= width]
    later = [cells for _, cells in full[len(full) // 2 :]]
    numeric = [place for place in range(width) if 2 * sum(is_number(cells[place]) for cells in later) > len(later)]
    header: Row | None = None
    for line, cells in full[:_MAX_TITLE_ROWS]:
        if _is_known_header(cells, known_names) or (header is None and _counts_columns(cells[:width], later)):
            return cells, line + 1
        if any(is_number(cells[place]) for place in numeric):
            if header is not None:
                return header[1], header[0] + 1
            # A first row with a cell missing is data, not a title.
            return None, next(at for at, row in head if at == line or is_number(row[0]) or all([*row, ""][:2]))
        header = line, cells
    line, cells = full[0]
    looks_like_names = all(re.fullmatch(r"[^\W\d]\w*", cell) for cell in cells[:width])
    prose_follows = 2 * sum(any(" " in cell or "." in cell for cell in row) for row in later) > len(later)
    return (cells, line + 1) if looks_like_names and prose_follows else (None, line)


def _counts_columns(cells: list[str], later: list[list[str]]) -> bool:
    """Return whether a row is 0, 1, 2, ... above fractions, as pandas heads columns that have no names."""
    numbers = [str(place) for place in range(len(cells))]
    has_fractions = any(re.search(r"\d[.,]\d", cell) for row in later for cell in row)
    return len(cells) > 2 and cells in (numbers, ["", *numbers[:-1]]) and has_fractions
