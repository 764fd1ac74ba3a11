"""Versioned JSON files, content hashes, and the check that a hashed file is still the same."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from quantmill.errors import InputError

Stamps = Mapping[Path, tuple[int, ...]]


def write_versioned_json(path: Path, version: int, content: Mapping[str, Any]) -> None:
    """Write a line for each key, and for each item of a list at the top."""
    encode = json.JSONEncoder(allow_nan=False).encode

    def lines(value: Any) -> str:
        if value and isinstance(value, list):
            return "[\n  " + ",\n  ".join(map(encode, value)) + "\n ]"
        return encode(value)

    members = (f" {encode(key)}: {lines(value)}" for key, value in {"format_version": version, **content}.items())
    path.write_text("{\n" + ",\n".join(members) + "\n}\n", encoding="utf-8")


def read_versioned_json(path: Path, version: int) -> dict[str, Any]:
    """Return the file's content without its version, refusing a format newer than `version`."""
    content: dict[str, Any] = json.loads(path.read_text(encoding="utf-8"))
    require_readable(str(path), content.pop("format_version"), version)
    return content


def require_readable(what: str, found: int, newest: int) -> None:
    if found > newest:
        raise InputError(f"{what} has format {found}, and this quantmill reads up to {newest}. Upgrade quantmill.")


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def json_digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def stamps_of(files: Iterable[Path]) -> dict[Path, tuple[int, ...]]:
    return {file: _stamp(file) for file in files}


@contextmanager
def requiring_unchanged(stamps: Stamps) -> Iterator[None]:
    """Raise at the end if a file has changed. That also explains any error of the block, and so replaces it."""
    try:
        yield
    except Exception:
        _require_unchanged(stamps)
        raise
    _require_unchanged(stamps)


def _require_unchanged(stamps: Stamps) -> None:
    for file, stamp in stamps.items():
        if _stamp(file) != stamp:
            raise InputError(
                f"{file} changed during the run. Nothing computed since then was kept. Run again, and leave the "
                "model and the data as they are until the run ends."
            ) from None


def _stamp(file: Path) -> tuple[int, ...]:
    """The ctime also shows a file that was rewritten and restored, which a second hash or the mtime would not."""
    try:
        status, link = file.stat(), file.lstat()
    except OSError:
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, link.st_ctime_ns
