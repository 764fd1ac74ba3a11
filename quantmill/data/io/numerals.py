"""Numbers as spreadsheets write them: with a decimal comma, grouped digits or a typographic minus.

`float` and pyarrow read no grouped digits, and `locale.atof` drops the group mark wherever it stands: 1,5 becomes 15.
"""

import re
from collections.abc import Iterable
from typing import Any

_NUMERAL = re.compile(r"[+-]?(?=[.,]?\d)[\d.,]+([eE][+-]?\d+)?", re.ASCII)
_GROUP_SPACE = re.compile("(?<=\\d)[ \u00a0\u202f\u2009'\u2019](?=\\d{3}(?!\\d))")
_TRUTH = {"true": 1.0, "false": 0.0}
_TO_ASCII = {code + 0xFEE0: code for code in range(0x21, 0x7F)} | {0x3000: 0x20, 0x2212: 0x2D}  # Full width, and minus.


def _plain(cell: str) -> str:
    # A leading apostrophe, or ="...", is how a spreadsheet keeps a number as text.
    cell = cell.translate(_TO_ASCII).strip().removeprefix("'")
    return _GROUP_SPACE.sub("", cell[2:-1] if cell.startswith('="') and cell.endswith('"') else cell)


def parse_number(cell: Any, decimal: str) -> float | None:
    """Return the cell's value, or None if it is not a number written with this decimal mark."""
    if not isinstance(cell, str):
        try:
            return float(cell)
        except (TypeError, ValueError, OverflowError):
            return None
    text = _plain(cell)
    if not _NUMERAL.fullmatch(text):
        return _TRUTH.get(text.lower())
    group = "," if decimal == "." else "."
    whole, _, fraction = text.partition(decimal)
    if group in fraction or (group in whole and not re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}(\{group}\d{{3}})+", whole)):
        return None
    return None if decimal in fraction else float(text.replace(group, "").replace(decimal, "."))


def is_number(cell: Any) -> bool:
    return parse_number(cell, ".") is not None or parse_number(cell, ",") is not None


def decimal_mark(cells: Iterable[Any]) -> str | None:
    """Return the mark that the first unambiguous cell uses, or None if cells such as 1,234 leave it open."""
    is_ambiguous = False
    for cell in cells:
        if isinstance(cell, str) and ("," in cell or "." in cell):
            point, comma = parse_number(cell, "."), parse_number(cell, ",")
            if (point is None) != (comma is None):
                return "." if comma is None else ","
            is_ambiguous |= point is not None and "," in cell
    return None if is_ambiguous else "."
