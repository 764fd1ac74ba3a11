"""Listing the caches, and evicting the least recently used entries."""

import re
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from quantmill.tasks.cache.shared_store import SharedStore, open_url
from quantmill.tasks.cache.store import PINS
from quantmill.tasks.cache.workspaces import workspaces

_ENTRY = re.compile(r"[a-z]+/[0-9a-f]{32,64}(?=/|\.(draft/|checkpoints/|lease$))")
_IN_USE_SECONDS = 3600  # Runs on other hosts cannot be asked, so whatever they used lately is theirs.


@dataclass(frozen=True)
class Stored:
    name: str  # STAGE/KEY. It covers the entry's draft and checkpoints too.
    size: int
    used_at: float


def list_entries(url: str) -> list[Stored]:
    """Return the entries, the least recently used first. Whatever else lies there is not ours."""
    filesystem, root = open_url("QUANTMILL_STORE", url)
    sizes, times = defaultdict[str, int](int), defaultdict[str, float](float)
    for path, file in filesystem.find(root, detail=True).items():
        if found := _ENTRY.match(path.removeprefix(f"{root}/")):
            changed = file["mtime"] if "mtime" in file else file["LastModified"].timestamp()
            sizes[found[0]] += file["size"]
            times[found[0]] = max(times[found[0]], changed)
    return sorted((Stored(name, sizes[name], times[name]) for name in sizes), key=lambda entry: entry.used_at)


def prune(entries: Sequence[Stored], remove: Callable[[Stored], bool], seconds: float, size: float) -> list[Stored]:
    """Remove those unused for `seconds`, and more until the rest fit in `size`. Return what is left."""
    total, left = sum(entry.size for entry in entries), []
    for entry in entries:
        if (time.time() - entry.used_at > seconds or total > size) and remove(entry):
            total -= entry.size
        else:
            left.append(entry)
    return left


def remove_local(root: Path, entry: Stored) -> bool:
    """A run pins an entry under the entry's lock, so under that lock the pins can be believed."""
    with suppress(Timeout), FileLock(root / f"{entry.name}.lock", blocking=False):
        if entry.name not in _pinned():
            for suffix in ("", ".draft", ".checkpoints"):
                shutil.rmtree(root / f"{entry.name}{suffix}", ignore_errors=True)
            return True
    return False


def remove_shared(store: SharedStore, entry: Stored) -> bool:
    """Runs work from their own copies, and put back what a worker still needs."""
    if time.time() - entry.used_at < _IN_USE_SECONDS:
        return False
    store.withdraw(entry.name)
    for suffix in ("", ".lease"):
        with suppress(FileNotFoundError):
            for file in store.filesystem.find(f"{store.root}/{entry.name}{suffix}"):
                store.filesystem.rm_file(file)
    if "://" not in store.url:
        shutil.rmtree(Path(store.root, entry.name), ignore_errors=True)
    return True


def _pinned() -> set[str]:
    names = set()
    for folder in workspaces(alive=True):
        with suppress(FileNotFoundError):
            names.update((folder / PINS).read_text(encoding="utf-8").split())
    return names
