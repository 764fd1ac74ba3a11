"""Labels from a table's column or from names, as numbers."""

import math
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from quantmill.data.numerals import parse_number
from quantmill.data.tables import Table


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
    spellings: list[str] = []
    first_name, numbers = "", 0
    for where, cell in cells:
        number = parse_number(cell, decimal)
        if number is not None and math.isfinite(number):
            numbers += 1
            values.append(number)
        elif isinstance(cell, str) and cell.strip():
            first_name = first_name or f"'{cell}' in {where}"
            values.append(names.setdefault(cell.strip().casefold(), len(names)))
            spellings += [cell.strip()] * (len(names) - len(spellings))
        else:
            warnings.append(f"The labels are not used, because {where} holds no single number or name.")
            return None
    if names and numbers:
        warnings.append(f"The labels are not used, because they mix numbers with names, such as {first_name}.")
        return None
    found = np.asarray(values)
    if names:
        classes = sorted(spellings)
        return Labels(np.argsort(np.argsort(spellings))[found.astype(np.int64)].astype(np.int64), tuple(classes))
    whole = bool((found == np.round(found)).all() and (np.abs(found) < 2**53).all())
    return Labels(found.astype(np.int64) if whole else found)
