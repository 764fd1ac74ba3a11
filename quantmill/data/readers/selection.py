"""Picks the reader for a path, and calls it."""

import inspect
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from quantmill.data.io.folders import LABEL_FILE, Listing, list_files
from quantmill.data.readers import READERS, Request
from quantmill.data.readers.objects import open_object
from quantmill.data.readers.text import TextSource, from_strings
from quantmill.data.source import Source, counted, listed
from quantmill.errors import InputError, suggest
from quantmill.plugins import bind, blamed_on, code_digest
from quantmill.storage import json_digest

_NOTES = re.compile(r"(readme|licen[cs]e)\.txt", re.IGNORECASE)


def open_source(section: str, content: Any, request: Request) -> Source:
    """Open `content` if given, or else what the settings name. `section` is "data" or "eval", for messages."""
    if content is not None and not isinstance(content, str | os.PathLike):
        return _as_source(content, request, f"the {section} argument")
    path = request.settings.path if content is None else os.fspath(content)
    if target := request.settings.loader.get("_target_"):
        with blamed_on(f"The loader {target}"):
            reader = bind("data.loader", request.settings.loader)
            if takes_request(reader) and path and (found := _expanded(path)).exists():
                request = replace(request, listing=_listing(found))
            source = _read(reader, path, request, f"the loader {target}")
        source.settings_used |= {"loader"}
        source.digest = json_digest([source.digest, code_digest("data.loader._target_", target)])
        return source
    try:
        found = existing(f"{section}.path", path)
        return (_open_folder if found.is_dir() else _open_file)(found, replace(request, listing=_listing(found)))
    except OSError as error:
        raise InputError(
            f"{error.filename or path} cannot be read: {error.strerror or error}. Check it and its permissions."
        ) from error


def existing(key: str, given: str | None) -> Path:
    if not given:
        raise InputError(f"{key} is not set. Point it at a few hundred real samples: {_formats()}.")
    if not (path := _expanded(given)).exists():
        beside = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
        hint = suggest(path.name, sorted(beside)) if beside else ""
        raise InputError(f"{key} is {path}, which does not exist. {hint if hint.endswith('?') else 'Check the path.'}")
    return path


def takes_request(reader: Callable[..., Any]) -> bool:
    """Only a keyword-only `request` without a value counts, since a loader's own argument may have that name."""
    with suppress(KeyError, ValueError):
        parameter = inspect.signature(reader).parameters["request"]
        return parameter.kind is parameter.KEYWORD_ONLY and parameter.default is parameter.empty
    return False


def _read(reader: Callable[..., Any], path: str | None, request: Request, what: str) -> Source:
    content = reader(*([] if path is None else [path]), **({"request": request} if takes_request(reader) else {}))
    source = _as_source(content, request, what)
    source.warnings += request.warnings
    return source


def _as_source(content: Any, request: Request, what: str) -> Source:
    if isinstance(content, Source):
        return content
    if request.settings.tokenizer and isinstance(content, list | tuple) and all(isinstance(x, str) for x in content):
        return TextSource(from_strings(list(content)), request, what)
    return open_object(content, request.interface, what, request.columns)


def _expanded(path: str) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 - Path.expanduser raises on an unknown user


def _listing(path: Path) -> Listing:
    return Listing(path, list(list_files(path))) if path.is_dir() else Listing(path.parent, [path.name], False)


def _format_of(file: str) -> str | None:
    return next((name for name in READERS.names() if file.lower().endswith(READERS.traits(name)["suffixes"])), None)


def _formats() -> str:
    kinds = (f"{name} ({', '.join(READERS.traits(name)['suffixes'])})" for name in READERS.names())
    return f"{' or '.join(kinds)} files"


def _open_file(path: Path, request: Request) -> Source:
    kind = _format_of(path.name)
    if kind is None or not path.is_file():
        boxes = f" COCO's JSON goes in {request.section}.labels." * (path.suffix.lower() == ".json")
        raise InputError(f"{path} is in no format that quantmill reads. Give {_formats()}, or set data.loader.{boxes}")
    return _read(READERS[kind], str(path), request, str(path))


def _open_folder(root: Path, request: Request) -> Source:
    names = request.listing.names
    found: dict[str, list[str]] = {}
    for name in names:
        if (kind := _format_of(name)) and name.lower() != LABEL_FILE and not _NOTES.fullmatch(name.rpartition("/")[2]):
            found.setdefault(kind, []).append(name)
    if not found:
        only = f", only {listed(names)}" if names else ""
        raise InputError(f"{root} holds no samples{only}. Give a folder with {_formats()}.")
    # Annotations and transcripts often lie beside the samples, and may outnumber them.
    media = [kind for kind in found if not READERS.traits(kind).get("sidecar")]
    takes_text = request.settings.tokenizer and not request.config.keys() & {"alphabet", "found_tokenizer"}
    kind = max(media if media and not takes_text else found, key=lambda kind: len(found[kind]))
    labels = [name for name in names if name.lower() == LABEL_FILE and READERS.traits(kind).get("labels_csv")]
    skipped = sorted(set(names) - {*found[kind], *labels}, key=lambda name: (_format_of(name) not in media, name))

    def summary() -> str:
        read = counted(len(set(names) - {*skipped, *labels, *annotations}), f"{kind} file")
        return f"Read {read} in {root}, and skipped {len(skipped):,}: {listed(skipped)}."

    annotations: set[str] = set()
    try:
        source = _read(READERS[kind], str(root), replace(request, listing=Listing(root, found[kind])), str(root))
    except InputError as error:
        if skipped and kind not in media:  # The real samples may be in a format that is not read.
            raise InputError(f"{error} {summary()}") from error
        raise
    files = source.annotations.files if source.annotations else ()
    annotations |= {file.relative_to(root).as_posix() for file in files if file.is_relative_to(root)}
    skipped = [name for name in skipped if name not in annotations]
    source.warnings += [summary()] if skipped else []
    source.settings_used |= {"label_column"} if labels else set()
    return source
