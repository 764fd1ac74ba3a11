"""Tables of text, or of numbers whose columns are one input's features or are named after the inputs."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from quantmill.data.input_shapes import fixed, is_float
from quantmill.data.io.columns import columns_of, require_clear_label, with_columns
from quantmill.data.io.delimited import name_key
from quantmill.data.io.labels import column_labels
from quantmill.data.io.npy import StoredArray
from quantmill.data.io.numerals import is_number, parse_number
from quantmill.data.io.spill import Spill
from quantmill.data.io.table import LABEL_NAMES, Table, joined, open_table
from quantmill.data.readers import READERS, Request
from quantmill.data.readers.arrays import ArraySource, to_numpy
from quantmill.data.readers.objects import SequenceSource
from quantmill.data.readers.text import TextSource, from_table
from quantmill.data.source import LABELS, Source, counted, listed, no_samples
from quantmill.errors import InputError
from quantmill.graph.interface import Interface, TensorSpec
from quantmill.settings.data import DataSettings

_MAX_LISTED = 8

Layout = dict[TensorSpec, list[int]]  # The columns of each input.


@READERS.register("table", suffixes=(".csv", ".tsv", ".tab", ".jsonl", ".ndjson", ".parquet"), sidecar=True)
def read_table(path: str, *, request: Request) -> Source:
    interface, data, warnings = request.interface, request.settings, request.warnings
    wanted = [*(data.columns or []), data.label_column, *(spec.name for spec in interface.inputs)]
    table = joined([open_table(file, warnings, wanted) for file in request.files], Path(path))
    data = with_columns(data, request.columns, table)
    # A tokenizer that only lies beside the model does not turn a table of token numbers into text.
    if data.tokenizer and not ("found_tokenizer" in request.config and _holds_only_numbers(table)):
        corpus = from_table(table, data, warnings, "generates" in request.config)
        return TextSource(corpus, replace(request, settings=data), str(table.path))
    return _numbers(table, interface, data, warnings)


def _holds_only_numbers(table: Table) -> bool:
    return all(isinstance(cell, list) or is_number(cell) for cells in table.head() for cell in cells)


def _numbers(table: Table, interface: Interface, data: DataSettings, warnings: list[str]) -> Source:
    first = table.head(1)
    if not first:
        raise no_samples(table.path)
    layout, label = _layout(table, interface, data, warnings)
    used = [at for columns in layout.values() for at in columns]
    labels = None if label is None else column_labels(table, label, table.rows(), warnings)
    extra = {} if labels is None else {LABELS: labels.values}
    rows = _rows(table, layout, table.decimal(used))
    source: Source
    if any(spec.dtype == "object" for spec in layout) or any(isinstance(first[0][at], list) for at in used):
        samples = (row | {name: values[index] for name, values in extra.items()} for index, row in enumerate(rows))
        source = SequenceSource(samples, interface, str(table.path))
    else:
        source = ArraySource(interface, str(table.path))
        source.add(_stored(rows, str(table.path)) | extra, str(table.path))
        source.finish()
    source.classes = labels.classes if labels else ()
    source.settings_used = frozenset(["label_column"] + ["columns"] * (len(layout) == 1))
    source.columns = columns_of(table, used, label) if len(layout) == 1 else None
    source.description = f"{counted(len(source), 'row')} of {counted(len(used), 'column')} ({_listed(table, used)})"
    if labels is not None and label is not None:
        source.description += f" with labels from '{table.names[label]}'"
    source.description += ", used as they are"
    return source


def _layout(table: Table, interface: Interface, data: DataSettings, warnings: list[str]) -> tuple[Layout, int | None]:
    chosen = None if data.columns is None else [table.column("data.columns", column) for column in data.columns]
    named = {spec: at for spec in interface.inputs if (at := table.find([name_key(spec.name)])) is not None}
    label = None if data.label_column is None else table.column("data.label_column", data.label_column)
    if label is None and (label := table.find(LABEL_NAMES)) in [*(chosen or []), *named.values()]:
        label = None
    spec = interface.inputs[0]
    if len(interface.inputs) == 1:
        whole = chosen is None and spec in named and isinstance(table.head(1)[0][named[spec]], list)
        if whole or chosen:
            return {spec: chosen or [named[spec]]}, label
        features = _features(table, spec, label, warnings)
        if features and label is not None and data.label_column is None:
            require_clear_label(table, label, features, interface, warnings)
        return {spec: features}, label
    for spec in interface.inputs:
        if spec not in named:
            raise InputError(
                f"{table.path} has no column for the model's input {spec}. Name a column after each input; "
                "or, if the table holds text, name the model's tokenizer in data.tokenizer."
            )
    return {spec: [at] for spec, at in named.items()}, label


def _features(table: Table, spec: TensorSpec, label: int | None, warnings: list[str]) -> list[int]:
    """Return the columns but for remarks and names, if leaving those out gives just what the model takes."""
    columns, head = table.others(label), table.head()
    numeric = [at for at in columns if any(is_number(cells[at]) for cells in head)]
    wanted = math.prod(fixed(size) or 0 for size in (spec.shape or ())[1:])
    for at in sorted(set(range(len(table.names))) - {*columns, label}):
        if table.names[at] and any((parse_number(cells[at], ".") or 0) % 1 > 0 for cells in head):
            raise InputError(
                f"Column '{table.names[at]}' of {table.path} is named like a row number, but holds fractions. "
                "Is it a feature? Name the features in data.columns."
            )
    if len(numeric) != wanted:
        return columns
    if words := [f"'{table.names[at]}'" for at in columns if at not in numeric]:
        warnings.append(
            f"Skipped {counted(len(words), 'column')} of {table.path} with no numbers: {listed(words)}. "
            "Name the features in data.columns, and any labels in data.label_column."
        )
    return numeric


def _rows(table: Table, layout: Layout, decimal: str) -> Iterator[dict[str, np.ndarray]]:
    def value(cell: Any, spec: TensorSpec, number: int, column: int) -> Any:
        if spec.dtype == "object":
            return str(cell)
        found = parse_number(cell, decimal)
        if found is None or not math.isfinite(found) or not (is_float(spec) or found.is_integer()):
            hint = "" if is_float(spec) else " For text, name the model's tokenizer in data.tokenizer."
            shown = "nothing" if cell in (None, "") else repr(cell)[:60]
            raise InputError(
                f"There is {shown} in {table.where(number, column)}, where the model's {spec} needs a finite number. "
                f"Fix the cell, or name the right columns in data.columns.{hint}"
            )
        return found if is_float(spec) or abs(found) >= 2**63 else int(found)

    for number, cells in table.rows():
        row = {}
        for spec, columns in layout.items():
            if len(columns) == 1 and isinstance(cells[columns[0]], list):
                row[spec.name] = to_numpy(cells[columns[0]])
            else:
                values = np.array([value(cells[at], spec, number, at) for at in columns])
                row[spec.name] = values.reshape(_row_shape(table, spec, columns))
        yield row


def _row_shape(table: Table, spec: TensorSpec, columns: list[int]) -> list[int]:
    if spec.shape is None:
        return [len(columns)]
    declared = spec.shape if len(spec.shape) == 1 and len(columns) > 1 else spec.shape[1:]
    sizes = [fixed(size) or -1 for size in declared]
    known = abs(math.prod(sizes))
    if columns and (known == len(columns) or (sizes.count(-1) == 1 and len(columns) % known == 0)):
        return sizes
    raise InputError(
        f"{table.path} has {counted(len(columns), 'column')} of features ({_listed(table, columns)}), "
        f"but the model takes {spec}. Name the features in data.columns, or the labels in data.label_column."
    )


def _listed(table: Table, columns: list[int]) -> str:
    return " | ".join([table.names[at] for at in columns[:_MAX_LISTED]] + ["..."] * (len(columns) > _MAX_LISTED))


def _stored(rows: Iterator[dict[str, np.ndarray]], what: str) -> dict[str, Any]:
    first = next(rows)
    spills = {name: Spill(what) for name in first}
    count = 0
    for row in itertools.chain([first], rows):
        count += 1
        for name, values in row.items():
            if (values.shape, values.dtype) != (first[name].shape, first[name].dtype):
                raise InputError(f"Sample {count} of {what} differs from the first in the form of '{name}'. Fix it.")
            spills[name].append(values.tobytes())
    return {name: StoredArray(what, (count, *v.shape), v.dtype, spills[name].open) for name, v in first.items()}
