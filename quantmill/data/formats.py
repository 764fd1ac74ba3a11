"""Picks the reader for a path, a loader or a Python object."""

import os
from pathlib import Path
from typing import Any

from quantmill.data.arrays import open_array_file, open_array_folder
from quantmill.data.audio import AudioSource
from quantmill.data.corpus import from_strings, from_table, from_text_files
from quantmill.data.folders import LABEL_FILE, Listing, list_files
from quantmill.data.images import IMAGE_SUFFIXES, ImageSource
from quantmill.data.numeric import open_numeric
from quantmill.data.roles import token_roles
from quantmill.data.sequences import open_object
from quantmill.data.source import Source, counted
from quantmill.data.tables import TABLE_SUFFIXES, joined, open_table
from quantmill.data.text import TextSource
from quantmill.data.user_code import blamed_on, call_loader, code_digest
from quantmill.errors import InputError, suggest
from quantmill.graph.interface import Interface
from quantmill.settings.data import DataSettings
from quantmill.storage import json_digest

ARRAY_SUFFIXES = (".npz", ".npy")
_KINDS = {
    "image": IMAGE_SUFFIXES,
    "array": ARRAY_SUFFIXES,
    "WAV": (".wav",),
    "text": (".txt",),
    "table": TABLE_SUFFIXES,
}
_FORMS = "images, WAV files, .npz or .npy arrays, or text or a table (.txt, .csv, .tsv, .jsonl, .parquet)"


def open_source(section: str, data: DataSettings, content: Any, interface: Interface) -> Source:
    """Open `content` if given, or else what `data` names. `section` is "data" or "eval", for messages."""
    if content is not None and not isinstance(content, str | os.PathLike):
        return _open_object(content, interface, data, f"the {section} argument")
    path = data.path if content is None else os.fspath(content)
    if target := data.loader.get("_target_"):
        with blamed_on(f"The loader {target}"):
            source = _open_object(call_loader(data.loader, path), interface, data, f"the loader {target}")
        source.digest = json_digest([source.digest, code_digest("data.loader._target_", target)])
        return source
    try:
        return _open_path(existing(f"{section}.path", path), interface, data)
    except OSError as error:
        raise InputError(
            f"{error.filename or path} cannot be read: {error.strerror or error}. Check it and its permissions."
        ) from error


def existing(key: str, given: str | None) -> Path:
    if not given:
        raise InputError(f"{key} is not set. Point it at a few hundred real samples: {_FORMS}.")
    path = Path(os.path.expanduser(given))  # noqa: PTH111 - Path.expanduser raises on an unknown user
    if not path.exists():
        beside = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
        hint = suggest(path.name, sorted(beside)) if beside else ""
        raise InputError(f"{key} is {path}, which does not exist. {hint if hint.endswith('?') else 'Check the path.'}")
    return path


def _open_object(content: Any, interface: Interface, data: DataSettings, what: str) -> Source:
    if data.tokenizer and isinstance(content, list | tuple) and all(isinstance(item, str) for item in content):
        return TextSource(from_strings(list(content)), interface, data, what)
    return open_object(content, interface, what)


def _kind(name: str) -> str | None:
    return next((kind for kind, suffixes in _KINDS.items() if name.lower().endswith(suffixes)), None)


def _open_path(path: Path, interface: Interface, data: DataSettings) -> Source:
    if path.is_dir():
        return _open_folder(path, interface, data)
    kind = _kind(path.name)
    if kind is None or not path.is_file():
        raise InputError(f"{path} is in no format that quantmill reads. Give {_FORMS}, or name your own data.loader.")
    if kind == "array":
        return open_array_file(path, interface)
    return _open_files(kind, Listing(path.parent, [path.name], labelled=False), interface, data)


def _open_folder(root: Path, interface: Interface, data: DataSettings) -> Source:
    found: dict[str, list[str]] = {}
    for name in list_files(root):
        if (kind := _kind(name)) and name.lower() != LABEL_FILE:
            found.setdefault(kind, []).append(name)
    if not found:
        raise InputError(f"{root} holds no samples. Give a folder with {_FORMS}.")
    # Notes, annotations and transcripts often lie beside the samples, and may outnumber them.
    media = [kind for kind in found if kind not in ("text", "table")]
    kind = max(media if media and not data.tokenizer else found, key=lambda kind: len(found[kind]))
    source = _open_files(kind, Listing(root, found[kind], data.label_column), interface, data)
    source.warnings += [
        f"Read the {kind} files in {root}, and left out {counted(len(found[other]), f'{other} file')}."
        for other in media
        if other != kind
    ]
    return source


def _open_files(kind: str, listing: Listing, interface: Interface, data: DataSettings) -> Source:
    if kind == "image":
        return ImageSource(listing, interface, data)
    if kind == "WAV":
        return AudioSource(listing, interface, data)
    if kind == "array":
        return open_array_folder(listing, interface)
    warnings: list[str] = []
    where = listing.root / listing.names[0] if len(listing.names) == 1 else listing.root
    if kind == "text" and (data.tokenizer or "ids" in token_roles(interface)):
        source: Source = TextSource(from_text_files(listing, warnings), interface, data, str(where))
    else:
        wanted = [*(data.columns or []), data.label_column, *(spec.name for spec in interface.inputs)]
        table = joined([open_table(listing.root / name, warnings, wanted) for name in listing.names], where)
        if data.tokenizer:
            source = TextSource(from_table(table, data, warnings), interface, data, str(where))
        else:
            source = open_numeric(table, interface, data, warnings)
    source.warnings += warnings
    return source
