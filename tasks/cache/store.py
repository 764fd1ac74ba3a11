"""The stage cache: one folder a result, named by its cache key, a hash of all that the result depends on."""

import json
import logging
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from quantmill.storage import file_digest, json_digest
from quantmill.tasks.cache.fingerprint import engine_digest
from quantmill.tasks.cache.shared_store import MANIFEST, STORE_FORMAT, Manifest, SharedStore, parse_manifest
from quantmill.tasks.log_capture import capturing_log

PINS = "pins"  # In a run's workspace: the entries that it uses, which pruning leaves alone.

logger = logging.getLogger("quantmill")

# Fills the folder that it is given, and returns a few words on what it did.
Builder = Callable[[Path], str]


@dataclass(frozen=True)
class Entry:
    """A cached artifact: a stage's result, by reference."""

    key: str
    folder: Path
    summary: str
    reused: bool
    by: str  # The run that it was built for.

    @property
    def name(self) -> str:
        return f"{self.folder.parent.name}/{self.key}"


def checkpoints_beside(draft: Path) -> Path:
    """Return a folder for a builder's progress. It outlives a killed build, and goes when the entry is published."""
    (folder := draft.with_suffix(".checkpoints")).mkdir(exist_ok=True)
    return folder


class Store:
    """Entries are always read from `root`. With `shared`, that is a cache of the shared store."""

    def __init__(self, root: Path, shared: SharedStore | None = None, workspace: Path | None = None, by: str = ""):
        self.root, self.shared, self.by = root, shared, by
        self._workspace = workspace
        self._used: set[str] = set()

    def fetch(self, stage: str, depends_on: Mapping[str, Any], build: Builder) -> Entry:
        """Return the stage's result, building it unless a whole one is stored. Its warnings are logged either way."""
        name = self.name(stage, depends_on)
        with self._locked(name), ExitStack() as stack:
            manifest = self._find(name)
            if manifest is None and self.shared:
                stack.enter_context(self.shared.lease(name).held(f"another host to finish the same {stage} stage"))
                manifest = self._find(name)
            if manifest is None:
                return self._entry(name, self._build(name, build), reused=False)
        return self._entry(name, manifest, reused=True)

    def find(self, name: str) -> Entry | None:
        with self._locked(name):
            manifest = self._find(name)
        return None if manifest is None else self._entry(name, manifest, reused=True)

    def name(self, stage: str, depends_on: Mapping[str, Any]) -> str:
        return f"{stage}/{json_digest([STORE_FORMAT, engine_digest(), stage, depends_on])}"

    def share_again(self) -> None:
        """Put back whatever this run has used and the shared store has lost."""
        for name in sorted(self._used):
            with self._locked(name):
                self._find(name)

    @contextmanager
    def _locked(self, name: str) -> Iterator[None]:
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        with waiting_for(self.root / f"{name}.lock", f"another run to finish the same {Path(name).parent} stage"):
            if self._workspace:
                with (self._workspace / PINS).open("a", encoding="utf-8") as pins:
                    print(name, file=pins)
            yield

    def _entry(self, name: str, manifest: Manifest, reused: bool) -> Entry:
        self._used.add(name)
        for warning in manifest["warnings"] if reused else ():
            logger.warning("%s", warning)
        return Entry(Path(name).name, self.root / name, manifest["summary"], reused, manifest["by"])

    def _find(self, name: str) -> Manifest | None:
        folder = self.root / name
        ours, theirs = _read_whole(folder), self.shared and self.shared.manifest(name)
        # Two hosts may have built it, alike but for the last bits. All must go on from the same one.
        if self.shared and theirs and not (ours and ours["files"] == theirs["files"]):
            with _temporary_folder(folder) as draft:
                if self.shared.download(name, theirs, draft):
                    return _publish(draft, theirs)
            theirs = None
        if ours and not theirs:
            self._share(name, ours)
        if ours:
            (folder / MANIFEST).touch()  # Pruning goes by the last use.
        return ours

    def _build(self, name: str, build: Builder) -> Manifest:
        with _temporary_folder(self.root / name) as draft:
            with _collecting_warnings() as warnings:
                summary = build(draft)
            manifest = _publish(draft, new_manifest(_digests(draft), summary, warnings, self.by))
        self._share(name, manifest)
        if (checkpoints := draft.with_suffix(".checkpoints")).exists():
            shutil.rmtree(checkpoints, ignore_errors=True)
            if self.shared:
                self.shared.remove(f"{name}.checkpoints")
        return manifest

    def _share(self, name: str, manifest: Manifest) -> None:
        if self.shared:
            self.shared.upload(name, {file: self.root / name / file for file in manifest["files"]}, manifest)


def new_manifest(files: Mapping[str, str], summary: str, warnings: list[str], by: str) -> Manifest:
    return {"format_version": STORE_FORMAT, "summary": summary, "warnings": warnings, "by": by, "files": files}


@contextmanager
def waiting_for(path: Path, what: str) -> Iterator[None]:
    """Hold a lock that the system frees when its holder dies."""
    lock = FileLock(path)
    with suppress(Timeout):
        lock.acquire(timeout=1)
    if not lock.is_locked:
        logger.info("Waiting for %s", what)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextmanager
def _temporary_folder(folder: Path) -> Iterator[Path]:
    # One name will do under the lock, and lets this build clear away one that was killed.
    draft = folder.with_suffix(".draft")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    try:
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _publish(draft: Path, manifest: Manifest) -> Manifest:
    (draft / MANIFEST).write_text(json.dumps(manifest, indent=1), encoding="utf-8")
    shutil.rmtree(draft.with_suffix(""), ignore_errors=True)
    draft.rename(draft.with_suffix(""))
    return manifest


def _read_whole(folder: Path) -> Manifest | None:
    """Return the entry's manifest, or None if the entry is absent or is not as it was written."""
    try:
        manifest = parse_manifest((folder / MANIFEST).read_bytes())
        return manifest if manifest and manifest["files"] == _digests(folder) else None
    except OSError:
        return None


def _digests(folder: Path) -> dict[str, str]:
    files = [file for file in folder.rglob("*") if file.is_file() and file != folder / MANIFEST]
    return {file.relative_to(folder).as_posix(): file_digest(file) for file in sorted(files)}


@contextmanager
def _collecting_warnings() -> Iterator[list[str]]:
    messages: list[str] = []
    with capturing_log(lambda record: messages.append(record.getMessage()), logging.WARNING):
        yield messages
