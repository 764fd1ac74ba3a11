"""Text files in the encodings that editors and spreadsheets write."""

import json
from collections.abc import Iterator
from pathlib import Path

from quantmill.errors import InputError

MAX_LINE_LENGTH = 2**24


class TextFile:
    def __init__(self, path: Path, warnings: list[str]) -> None:
        self.path, self._encoding = path, _encoding(path)
        if self._encoding == "cp1252":
            warnings.append(f"{path} is not UTF-8, so it is read as Windows-1252. If that is wrong, save it as UTF-8.")

    def lines(self, in_pieces: bool = False) -> Iterator[str]:
        """Yield lines that end in a plain newline. One above the limit is refused, or comes `in_pieces`."""
        try:
            with self.path.open(encoding=self._encoding) as file:
                while line := file.readline(2**16 if in_pieces else MAX_LINE_LENGTH):
                    if len(line) == MAX_LINE_LENGTH:
                        raise InputError(f"{self.path} has a line of over {MAX_LINE_LENGTH:,} characters. Break it up.")
                    # Concatenated files carry byte-order marks inside, and DOS ends a file with Ctrl-Z.
                    line = line.lstrip("\ufeff").rstrip("\x1a\0")
                    if "\0" in line:
                        raise UnicodeError("it holds NUL bytes")
                    yield line
        except UnicodeError as error:
            raise InputError(f"{self.path} is not text in a known encoding ({error}). Save it as UTF-8.") from error


def _encoding(path: Path) -> str:
    """Without a byte-order mark, fixed rules apply: charset-normalizer can take short Windows-1252 text for UTF-16."""
    with path.open("rb") as file:
        start = file.read(4096)
    if (marked := json.detect_encoding(start)) in ("utf-8-sig", "utf-16", "utf-32"):
        return marked
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise InputError(f"{path} is a workbook or an archive, not text. Unpack it, or save it as CSV.")
    even, odd = start[::2].count(0), start[1::2].count(0)
    if abs(even - odd) > len(start) / 4:
        return "utf-16-be" if even > odd else "utf-16-le"
    try:
        with path.open(encoding="utf-8") as text:
            while text.read(2**20):
                pass
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8"
