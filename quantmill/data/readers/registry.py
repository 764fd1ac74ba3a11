"""Picks the reader for a path, a loader or a Python object."""

import os
import re
from pathlib import Path
from typing import Any

from quantmill.data.readers.arrays import open_array_file, open_array_folder
from quantmill.data.readers.audio import AudioSource
from quantmill.data.readers.audio_file import AUDIO_SUFFIXES
from quantmill.data.readers.columns import following
from quantmill.data.readers.corpus import from_strings, from_table, from_text_files
from quantmill.data.readers.folders import LABEL_FILE, Listing, list_files
from quantmill.data.readers.images import IMAGE_SUFFIXES, ImageSource
from quantmill.data.readers.numeric import open_numeric
from quantmill.data.readers.objects import open_object
from quantmill.data.readers.tables import TABLE_SUFFIXES, joined, open_table
from quantmill.data.readers.text import TextSource
from quantmill.data.source import Columns, Source, counted, listed
from quantmill.data.token_roles import token_roles
from quantmill.errors import InputError, suggest
from quantmill.graph.interface import Interface
from quantmill.plugins import blamed_on, call_loader, code_digest
from quantmill.settings.data import DataSettings
from quantmill.storage import json_digest

ARRAY_SUFFIXES = (".npz", ".npy")
_KINDS = {
    "image": IMAGE_SUFFIXES,
    "array": ARRAY_SUFFIXES,
    "audio": AUDIO_SUFFIXES,
    "text": (".txt",),
    "table": TABLE_SUFFIXES,
}
_FORMS = (
    "images, audio (WAV, FLAC, OGG, MP3), arrays (.npz, .npy), or text or a table (.txt, .csv, .tsv, .jsonl, .parquet)"
)
_NOTES = re.compile(r"(readme|licen[cs]e)\.txt", re.IGNORECASE)


def open_source(section: str, data: DataSettings, content: Any, interface: Interface, like: Columns | None) -> Source:
    """Open `content` if given, or else what `data` names.

    `section` is "data" or "eval", for messages. `like` are the columns that were read from the data, for "eval".
    """
    if content is not None and not isinstance(content, str | os.PathLike):
        return _open_object(content, interface, data, f"the {section} argument", like)
    path = data.path if content is None else os.fspath(content)
    if target := data.loader.get("_target_"):
        with blamed_on(f"The loader {target}"):
            source = _open_object(call_loader(data.loader, path), interface, data, f"the loader {target}", like)
        source.settings_used |= {"loader"}
        source.digest = json_digest([source.digest, code_digest("data.loader._target_", target)])
        return source
    try:
        return _open_path(existing(f"{section}.path", path), interface, data, like)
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


def _open_object(content: Any, interface: Interface, data: DataSettings, what: str, like: Columns | None) -> Source:
    if data.tokenizer and isinstance(content, list | tuple) and all(isinstance(item, str) for item in content):
        return TextSource(from_strings(list(content)), interface, data, what)
    return open_object(content, interface, what, like)


def _kind(name: str) -> str | None:
    return next((kind for kind, suffixes in _KINDS.items() if name.lower().endswith(suffixes)), None)


def _open_path(path: Path, interface: Interface, data: DataSettings, like: Columns | None) -> Source:
    if path.is_dir():
        return _open_folder(path, interface, data, like)
    kind = _kind(path.name)
    if kind is None or not path.is_file():
        raise InputError(f"{path} is in no format that quantmill reads. Give {_FORMS}, or name your own data.loader.")
    if kind == "array":
        return open_array_file(path, interface)
    return _open_files(kind, Listing(path.parent, [path.name], labelled=False), interface, data, like)


def _open_folder(root: Path, interface: Interface, data: DataSettings, like: Columns | None) -> Source:
    names = list(list_files(root))
    found: dict[str, list[str]] = {}
    for name in names:
        if (kind := _kind(name)) and name.lower() != LABEL_FILE and not _NOTES.fullmatch(name.rpartition("/")[2]):
            found.setdefault(kind, []).append(name)
    if not found:
        only = f", only {listed(names)}" if names else ""
        raise InputError(f"{root} holds no samples{only}. Give a folder with {_FORMS}.")
    # Annotations and transcripts often lie beside the samples, and may outnumber them.
    media = [kind for kind in found if kind not in ("text", "table")]
    kind = max(media if media and not data.tokenizer else found, key=lambda kind: len(found[kind]))
    labels = [name for name in names if name.lower() == LABEL_FILE and kind in media]
    skipped = sorted(set(names) - {*found[kind], *labels}, key=lambda name: (_kind(name) not in media, name))
    summary = (
        f"Read {counted(len(found[kind]), f'{kind} file')} in {root}, and skipped {len(skipped):,}: {listed(skipped)}."
    )
    try:
        source = _open_files(kind, Listing(root, found[kind], data.label_column), interface, data, like)
    except InputError as error:
        if skipped and kind not in media:  # The real samples may be in a format that is not read.
            raise InputError(f"{error} {summary}") from error
        raise
    source.warnings += [summary] if skipped else []
    source.settings_used |= {"label_column"} if labels else set()
    return source


def _open_files(kind: str, listing: Listing, interface: Interface, data: DataSettings, like: Columns | None) -> Source:
    if kind == "image":
        return ImageSource(listing, interface, data)
    if kind == "audio":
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
        data = following(data, like, table)
        if data.tokenizer:
            source = TextSource(from_table(table, data, warnings), interface, data, str(where))
        else:
            source = open_numeric(table, interface, data, warnings)
    source.warnings += warnings
    return source
