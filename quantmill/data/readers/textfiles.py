"""Text files in the encodings that editors and spreadsheets write."""

import codecs
from collections.abc import Iterator
from pathlib import Path

from quantmill.errors import InputError

LONGEST_LINE = 2**24
_MARKS = (  # The mark of UTF-32 begins with that of UTF-16.
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)


class TextFile:
    def __init__(self, path: Path, warnings: list[str]) -> None:
        self.path = path
        self._encoding = _encoding(path)
        if self._encoding == "cp1252":
            warnings.append(f"{path} is not UTF-8, so it is read as Windows-1252. If that is wrong, save it as UTF-8.")

    def lines(self, in_pieces: bool = False) -> Iterator[str]:
        """Yield lines that end in a plain newline. One above the limit is refused, or comes `in_pieces`."""
        try:
            with self.path.open(encoding=self._encoding) as file:
                while line := file.readline(2**16 if in_pieces else LONGEST_LINE):
                    if len(line) == LONGEST_LINE:
                        raise InputError(f"{self.path} has a line of over {LONGEST_LINE:,} characters. Break it up.")
                    # Joined files carry byte-order marks inside, and DOS ends a file with Ctrl-Z.
                    line = line.lstrip("\ufeff").rstrip("\x1a\0")
                    if "\0" in line:
                        raise UnicodeError("it holds NUL bytes")
                    yield line
        except UnicodeError as error:
            raise InputError(f"{self.path} is not text in a known encoding ({error}). Save it as UTF-8.") from error


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(4096)
        for mark, encoding in _MARKS:
            if start.startswith(mark):
                return encoding
        if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
            raise InputError(f"{path} is a workbook or an archive, not text. Unpack it, or save it as CSV.")
        even, odd = start[::2].count(0), start[1::2].count(0)
        if abs(even - odd) > len(start) / 4:
            return "utf-16-be" if even > odd else "utf-16-le"
        decoder = codecs.getincrementaldecoder("utf-8")()
        try:
            while start:
                decoder.decode(start)
                start = file.read(2**20)
            decoder.decode(b"", final=True)
        except UnicodeDecodeError:
            return "cp1252"
    return "utf-8"
