"""Which runs are alive on this home. Each has a folder, and a lock that the system frees however the run ends."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from quantmill.tasks.environment import home


@contextmanager
def workspace() -> Iterator[Path]:
    """Yield a scratch folder, whose name identifies the run."""
    folder = _root() / uuid.uuid4().hex
    try:
        with FileLock(folder.with_suffix(".lock")):
            folder.mkdir()
            yield folder
    finally:
        clear(folder)


def workspaces(alive: bool) -> list[Path]:
    """Return the folders of the runs that are going on, or those that killed runs left behind."""
    return [folder for folder in _root().iterdir() if folder.is_dir() and _is_locked(folder) == alive]


def abandon(folder: Path) -> None:
    """Leave the folder as a killed run would, for the next run to find. A new name takes no room on the disk."""
    with suppress(OSError):
        folder.rename(folder.with_suffix(".abandoned"))


def clear(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        folder.with_suffix(".lock").unlink()


def _is_locked(folder: Path) -> bool:
    try:
        with FileLock(folder.with_suffix(".lock"), blocking=False):
            return False
    except (Timeout, PermissionError):
        return True


def _root() -> Path:
    (root := home() / "running").mkdir(exist_ok=True)
    return root
