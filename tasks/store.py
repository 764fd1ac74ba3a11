"""The stage store: one folder a result, named by a hash of everything that the result depends on."""

import logging
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from quantmill.storage import file_digest, json_digest, read_versioned_json, write_versioned_json
from quantmill.tasks.fingerprint import engine_digest

STORE_FORMAT = 1
_MANIFEST = "entry.json"

logger = logging.getLogger("quantmill")

# Fills the folder that it is given, and returns a few words on what it did.
Builder = Callable[[Path], str]


@dataclass(frozen=True)
class Entry:
    """A reference to a stage's result. This is what tasks pass to each other."""

    key: str
    folder: Path
    summary: str
    reused: bool


class Store:
    def __init__(self, root: Path) -> None:
        self.root = root

    def fetch(self, stage: str, depends_on: Mapping[str, Any], build: Builder) -> Entry:
        """Return the stage's result, building it unless a whole one is stored. Its warnings are logged either way."""
        key = json_digest([STORE_FORMAT, engine_digest(), stage, depends_on])
        folder = self.root / stage / key
        folder.parent.mkdir(parents=True, exist_ok=True)
        with waiting_for(folder.with_suffix(".lock"), f"another run to finish the same {stage} stage"):
            manifest = _read_whole(folder)
            if manifest is None:
                return Entry(key, folder, _build(folder, build), reused=False)
        for warning in manifest["warnings"]:
            logger.warning("%s", warning)
        return Entry(key, folder, manifest["summary"], reused=True)


@contextmanager
def waiting_for(path: Path, what: str) -> Iterator[None]:
    """Hold a lock that the system frees when its holder dies."""
    lock = FileLock(path)
    try:
        lock.acquire(timeout=1)
    except Timeout:
        logger.info("Waiting for %s", what)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _build(folder: Path, build: Builder) -> str:
    # One name will do under the lock, and lets this build clear away one that was killed.
    draft = folder.with_suffix(".draft")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    try:
        with _collecting_warnings() as warnings:
            summary = build(draft)
        content = {"summary": summary, "warnings": warnings, "files": _digests(draft)}
        write_versioned_json(draft / _MANIFEST, STORE_FORMAT, content)
        shutil.rmtree(folder, ignore_errors=True)
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return summary


def _read_whole(folder: Path) -> dict[str, Any] | None:
    """Return the entry's manifest, or None if the entry is absent or is not as it was written."""
    try:
        manifest = read_versioned_json(folder / _MANIFEST, STORE_FORMAT)
        whole = {"summary", "warnings"} <= set(manifest) and manifest["files"] == _digests(folder)
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None
    return manifest if whole else None


def _digests(folder: Path) -> dict[str, str]:
    files = [file for file in folder.rglob("*") if file.is_file() and file != folder / _MANIFEST]
    return {file.relative_to(folder).as_posix(): file_digest(file) for file in sorted(files)}


class _Collector(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


@contextmanager
def _collecting_warnings() -> Iterator[list[str]]:
    collector = _Collector()
    logger.addHandler(collector)
    try:
        yield collector.messages
    finally:
        logger.removeHandler(collector)
