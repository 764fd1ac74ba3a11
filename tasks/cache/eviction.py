"""Listing the caches, and evicting the least recently used entries."""

import re
import shutil
import stat
import time
from collections import Counter, defaultdict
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
    name: str  # In a store, STAGE/KEY, which covers the entry's draft and checkpoints too.
    size: int
    used_at: float
    checkpoints: int = 0  # Of its size.


def list_entries(url: str) -> list[Stored]:
    """Return the entries, the least recently used first. Whatever else lies there is not ours."""
    filesystem, root = open_url("QUANTMILL_STORE", url)
    sizes, checkpoints, times = Counter[str](), Counter[str](), defaultdict[str, float](float)
    for path, file in filesystem.find(root, detail=True).items():
        if found := _ENTRY.match(path.removeprefix(f"{root}/")):
            changed = file["mtime"] if "mtime" in file else file["LastModified"].timestamp()
            sizes[found[0]] += file["size"]
            checkpoints[found[0]] += file["size"] * (f"{found[0]}.checkpoints/" in path)
            times[found[0]] = max(times[found[0]], changed)
    entries = [Stored(name, sizes[name], times[name], checkpoints[name]) for name in sizes]
    return sorted(entries, key=lambda entry: entry.used_at)


def folder_bytes(path: Path, seen: set[tuple[int, int]]) -> int:
    """Count each file once, however many hard links it has. `seen` holds those that were counted before."""
    total = 0
    for file in [path, *path.rglob("*")]:
        with suppress(FileNotFoundError):  # A live run may have removed it.
            if stat.S_ISREG((found := file.lstat()).st_mode) and (found.st_dev, found.st_ino) not in seen:
                seen.add((found.st_dev, found.st_ino))
                total += found.st_size
    return total


def prune_unlogged(root: Path, seconds: float, size: float) -> int:
    """Give up the oldest runs that wait for MLflow, and return how many."""
    folders = [folder for folder in root.glob("*/*/") if not folder.suffix]
    entries = [Stored(str(folder), folder_bytes(folder, set()), folder.stat().st_mtime) for folder in folders]

    def remove(entry: Stored) -> bool:
        with suppress(Timeout), FileLock(Path(entry.name).with_name("log.lock"), blocking=False):
            shutil.rmtree(entry.name, ignore_errors=True)
            return True
        return False

    return len(entries) - len(prune(sorted(entries, key=lambda entry: entry.used_at), remove, seconds, size))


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
    for suffix in ("", ".lease", ".checkpoints"):
        with suppress(FileNotFoundError):
            for file in store.filesystem.find(f"{store.root}/{entry.name}{suffix}"):
                store.filesystem.rm_file(file)
    if "://" not in store.url:
        for suffix in ("", ".checkpoints"):
            shutil.rmtree(Path(store.root, entry.name + suffix), ignore_errors=True)
    return True


def _pinned() -> set[str]:
    names = set()
    for folder in workspaces(alive=True):
        with suppress(FileNotFoundError):
            names.update((folder / PINS).read_text(encoding="utf-8").split())
    return names
