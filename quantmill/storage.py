"""Versioned JSON files and content hashes."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from quantmill.errors import InputError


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
