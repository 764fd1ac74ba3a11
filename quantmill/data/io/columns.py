"""Which of a table's columns is the label, and how the evaluation table's columns match the data's."""

import re
from collections.abc import Sequence
from dataclasses import replace

from quantmill.data.io.delimited import name_key
from quantmill.data.io.numerals import parse_number
from quantmill.data.io.table import LABEL_NAMES, Table
from quantmill.data.source import Columns
from quantmill.data.token_roles import rank, width
from quantmill.errors import InputError
from quantmill.graph.interface import Interface
from quantmill.settings.data import DataSettings

_CERTAIN_LABELS = ("label", "labels")  # The other usual names are also those of features.


def named_label(table: Table, warnings: list[str]) -> int | None:
    """Return the column with the most usual name for a label, and warn if another could be meant."""
    label = table.find(LABEL_NAMES)
    others = [name for at, name in enumerate(table.names) if at != label and name_key(name) in LABEL_NAMES]
    if label is not None and others and name_key(table.names[label]) not in _CERTAIN_LABELS:
        warnings.append(
            f"In {table.path}, '{table.names[label]}' is taken for the label, and not '{others[0]}'. "
            "Set data.label_column to choose."
        )
    return label


def require_clear_label(
    table: Table, label: int, features: Sequence[int], interface: Interface, warnings: list[str]
) -> None:
    """Refuse a label that was found by its name, if it could be a feature and the first or last column the label."""
    is_last = label > features[-1]
    end = features[:2] if is_last else features[:-3:-1]
    name, other = table.names[label], end[0]
    stems = [re.sub(r"\d+", "#", table.names[at]) for at in end]
    is_series = len(stems) == 2 and stems[0] == stems[1]  # As in pixel783, pixel784.
    if name_key(name) in _CERTAIN_LABELS or is_series:
        return
    question = (
        f"Is '{name}' or '{table.names[other]}' the label in {table.path}? The other is fed to the model as a feature. "
        "Name the label in data.label_column."
    )
    widths = [(width(spec) if rank(spec) == 2 else None) or 1 for spec in interface.outputs]
    classes = max(widths)
    if is_last:  # The usual place, so only values that cannot be the model's classes speak against it.
        if classes > 1 and _holds_classes(table, other, classes) and not _holds_classes(table, label, classes):
            raise InputError(question)
    elif label > features[0] or _holds_classes(table, other, classes) or name_key(table.names[other]) in LABEL_NAMES:
        raise InputError(question)
    else:
        warnings.append(f"{question} '{name}' is assumed.")


def _holds_classes(table: Table, column: int, classes: int) -> bool:
    """Return whether a column has only names, or class numbers from 0 or 1."""
    values = {parse_number(cells[column], ".") for cells in table.head()}
    return all(value is None or (value.is_integer() and -1 <= value <= classes) for value in values)


def columns_of(table: Table, features: Sequence[int], label: int | None) -> Columns | None:
    """Return the names of the columns that are read, if the table has names that tell them apart."""
    names = tuple(table.names[at] for at in features)
    if not table.has_header or len(names) < 2 or len(set(map(name_key, names))) < len(names):
        return None
    return Columns(names, None if label is None else table.names[label])


def with_columns(data: DataSettings, like: Columns | None, table: Table) -> DataSettings:
    """Return settings that read the same columns as were read from the data, if the table has them all."""
    own = set(map(name_key, table.names))
    if like is None or not table.has_header or not own.issuperset(map(name_key, like.features)):
        return data
    label = like.label if like.label is not None and name_key(like.label) in own else data.label_column
    return replace(data, columns=list(like.features), label_column=label)


def match_warnings(data: Columns | None, evaluation: Columns | None) -> list[str]:
    """Where names differ, columns go by position. Refuse that if a name shows it to be wrong."""
    if data is None or evaluation is None:
        return []
    keys = [name_key(name) for name in data.features]
    differing = [
        (first, second)
        for first, second in zip(data.features, evaluation.features, strict=False)
        if name_key(first) != name_key(second)
    ]
    for first, second in differing:
        if name_key(second) in keys:
            raise InputError(
                f"The evaluation data has the column '{second}' where the data has '{first}', and lacks some of "
                "the data's columns. Give both tables the same column names; their order may differ."
            )
    return [
        f"The evaluation data has the column '{second}' where the data has '{first}', so columns are matched by "
        "position. Give both tables the same column names to match them by name."
        for first, second in differing[:1]
    ]
