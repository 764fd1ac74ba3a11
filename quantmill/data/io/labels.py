"""Labels from a table's column or from names, as numbers."""

import math
import re
import unicodedata
from array import array
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from quantmill.data.io.numerals import parse_number
from quantmill.data.io.table import Table
from quantmill.data.source import listed

_FULL_STOP = re.compile(r"(?<=\w)\.$")


@dataclass(frozen=True)
class Labels:
    values: np.ndarray
    classes: tuple[str, ...] = ()


def column_labels(
    table: Table, column: int, rows: Iterable[tuple[int, list[Any]]], warnings: list[str]
) -> Labels | None:
    cells = ((table.where(number, column), row[column]) for number, row in rows)
    return encode_labels(cells, table.decimal([column]), warnings)


def encode_labels(cells: Iterable[tuple[str, Any]], decimal: str, warnings: list[str]) -> Labels | None:
    """Keep numbers, and number names in sorted order. Each cell comes after the words that say where it is."""
    values = array("d")
    names: dict[str, int] = {}
    spellings: defaultdict[str, Counter[str]] = defaultdict(Counter)
    first_name, numbers = "", 0
    for where, cell in cells:
        number = parse_number(cell, decimal)
        if number is not None and math.isfinite(number):
            numbers += 1
            values.append(number)
        elif isinstance(cell, str) and cell.strip():
            first_name = first_name or f"'{cell}' in {where}"
            name = _FULL_STOP.sub("", " ".join(unicodedata.normalize("NFKC", cell).split()))
            values.append(names.setdefault(name.casefold(), len(names)))
            spellings[name.casefold()][name] += 1
        else:
            warnings.append(f"The labels are not used, because {where} holds no single number or name.")
            return None
    if names and numbers:
        warnings.append(f"The labels are not used, because they mix numbers with names, such as {first_name}.")
        return None
    found = np.asarray(values)
    if names:
        classes = _classes(spellings.values(), warnings)
        places = {name.casefold(): place for place, name in enumerate(classes)}
        return Labels(np.array([places[name] for name in names], dtype=np.int64)[found.astype(np.int64)], classes)
    whole = bool((found == np.round(found)).all() and (np.abs(found) < 2**53).all())
    return Labels(found.astype(np.int64) if whole else found)


def _classes(spellings: Collection[Counter[str]], warnings: list[str]) -> tuple[str, ...]:
    """Sort the classes by their most frequent spelling, so that a stray capital renumbers none."""
    classes = sorted(max(counts, key=lambda name: (counts[name], name)) for counts in spellings)
    if any(len(counts) > 1 for counts in spellings) and classes != sorted(classes, key=str.casefold):
        warnings.append(
            f"The labels vary in letter case, and capitals sort first, so the classes are numbered {listed(classes)}. "
            "If the model has another order, give class numbers."
        )
    return tuple(classes)


def numbering_warnings(data: tuple[str, ...], evaluation: tuple[str, ...]) -> list[str]:
    """Warn if letter case gives the same classes other numbers in the evaluation data."""
    first, second = ([name.casefold() for name in names] for names in (data, evaluation))
    if first == second or sorted(first) != sorted(second):
        return []
    return [
        f"The classes are numbered {listed(data)} in the data, but {listed(evaluation)} in the evaluation data, "
        "because capitals sort first. Spell them alike, or give class numbers."
    ]
