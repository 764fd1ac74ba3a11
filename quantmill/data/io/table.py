"""One view of CSV, TSV, JSON Lines and Parquet: named columns, and rows read in order."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from quantmill.data.io.delimited import Delimited, name_key
from quantmill.data.io.numerals import decimal_mark
from quantmill.data.io.spill import require_room
from quantmill.data.io.text_file import TextFile
from quantmill.errors import InputError, suggest

LABEL_NAMES = ("label", "labels", "class", "classid", "target", "score", "similarity", "category", "sentiment")
FILE_NAMES = ("file", "filename", "path", "filepath", "image", "imagepath", "imageid", "audio", "name")
TEXT_NAMES = ("text", "sentence", "sentence1", "sentence2", "text1", "text2", "premise", "hypothesis")
ROW_NAMES = ("", "id", "idx", "index", "unnamed:0", "indexlevel0")

Rows = Callable[[], Iterator[tuple[int, list[Any]]]]


@dataclass(frozen=True)
class Table:
    path: Path
    names: list[str]  # "1", "2", ... where there is no header.
    rows: Rows  # Yields each row's number and cells.
    unit: str = "line"  # What those numbers count.
    has_header: bool = True

    def where(self, number: int, column: int) -> str:
        return f"column '{self.names[column]}' on {self.unit} {number} of {self.path}"

    def column(self, key: str, given: str | int) -> int:
        """Return the index of the column that a setting names."""
        if isinstance(given, int):
            if given > len(self.names):
                raise InputError(f"{key} asks for column {given}, but {self.path} has {len(self.names)}. Count from 1.")
            return given - 1
        found = self.names.index(given) if given in self.names else self.find([name_key(given)])
        if found is None:
            raise InputError(
                f"{key} asks for '{given}', but {self.path} has no such column. {suggest(given, self.names)}"
            )
        return found

    def find(self, keys: Iterable[str]) -> int | None:
        """Return the index of the first of these names that a column has."""
        own = [name_key(name) for name in self.names]
        for key in keys:
            if own.count(key) > 1:
                raise InputError(f"{self.path} has several columns named '{self.names[own.index(key)]}'. Rename one.")
            if key in own:
                return own.index(key)
        return None

    def others(self, *taken: int | None) -> list[int]:
        """Return the indices of the remaining columns, less those that only number the rows."""
        return [at for at, name in enumerate(self.names) if at not in taken and name_key(name) not in ROW_NAMES]

    def head(self, count: int = 100) -> list[list[Any]]:
        return [cells for _, cells in islice(self.rows(), count)]

    def decimal(self, columns: Sequence[int]) -> str:
        mark = decimal_mark(cells[column] for _, cells in self.rows() for column in columns)
        if mark is None:
            number, column, cell = next(
                (n, at, cells[at]) for n, cells in self.rows() for at in columns if decimal_mark([cells[at]]) is None
            )
            raise InputError(
                f"The comma of '{cell}' in {self.where(number, column)} may mark decimals or thousands. "
                "Save the numbers with a decimal point and no grouping."
            )
        return mark


def open_table(path: Path, warnings: list[str], wanted: Iterable[Any] = ()) -> Table:
    """Open a table. Column names that the user has `wanted` help to find a header under a title."""
    if path.suffix.lower() == ".parquet":
        return _parquet(path)
    file = TextFile(path, warnings)
    if path.suffix.lower() in (".jsonl", ".ndjson"):
        return _json_lines(file)
    known = {*LABEL_NAMES, *FILE_NAMES, *TEXT_NAMES, *(name_key(name) for name in wanted if isinstance(name, str))}
    table = Delimited(file, known)
    names = table.names or [str(place + 1) for place in range(table.width)]
    return Table(path, names, table.rows, has_header=bool(table.names))


def joined(tables: list[Table], root: Path) -> Table:
    """Return the shards of a table as one. Its rows are numbered straight through."""
    if len(tables) == 1:
        return tables[0]
    first, keys = tables[0], [name_key(name) for name in tables[0].names]
    orders: list[Sequence[int]] = []
    for table in tables:
        own = [name_key(name) for name in table.names]
        if own != keys and (sorted(own) != sorted(keys) or len(set(own)) < len(own)):
            raise InputError(f"{table.path} and {first.path} have different columns. Give just one of the files.")
        orders.append(range(len(keys)) if own == keys else [own.index(key) for key in keys])

    def rows() -> Iterator[list[Any]]:
        for table, order in zip(tables, orders, strict=True):
            yield from ([cells[at] for at in order] for _, cells in table.rows())

    return Table(root, first.names, lambda: enumerate(rows(), 1), "row", first.has_header)


def _json_lines(file: TextFile) -> Table:
    """By line, since pyarrow.json takes only UTF-8 and refuses a column of mixed types."""

    def records() -> Iterator[tuple[int, dict[str, Any]]]:
        for number, line in enumerate(file.lines(), 1):
            if line.strip():
                try:
                    record = json.loads(line.strip())
                except (ValueError, RecursionError) as error:
                    reason = getattr(error, "msg", error)
                    raise InputError(
                        f"Line {number} of {file.path} is not JSON ({reason}). Write one whole object on each line."
                    ) from error
                yield number, record if isinstance(record, dict) else {"text": record}

    names: dict[str, str] = {}
    for _, record in records():
        for name in record:
            names.setdefault(name_key(name), name)
    if not names:
        raise InputError(f"{file.path} is empty. Give a file with one JSON object for each sample.")

    def rows() -> Iterator[tuple[int, list[Any]]]:
        for number, record in records():
            cells = {name_key(name): value for name, value in record.items()}
            yield number, [cells.get(key) for key in names]

    return Table(file.path, list(names.values()), rows)


def _parquet(path: Path) -> Table:
    import pyarrow
    import pyarrow.parquet

    def refusal(error: Exception) -> InputError:
        return InputError(f"{path} is cut short or not a Parquet file ({error}). Save it again.")

    def rows() -> Iterator[tuple[int, list[Any]]]:
        try:
            with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
                batches = file.iter_batches(batch_size=256, use_threads=False)
                cells = (row for batch in batches for row in zip(*(c.to_pylist() for c in batch.columns), strict=True))
                yield from enumerate(map(list, cells), 1)
        except (pyarrow.ArrowException, OSError) as error:
            raise refusal(error) from error

    try:
        metadata = pyarrow.parquet.read_metadata(path)
    except (pyarrow.ArrowException, OSError) as error:
        raise refusal(error) from error
    require_room(sum(metadata.row_group(at).total_byte_size for at in range(metadata.num_row_groups)), str(path))
    return Table(path, metadata.schema.to_arrow_schema().names, rows, "row")
