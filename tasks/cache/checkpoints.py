"""Mirrors a stage's checkpoints in the shared store, so that another host can resume the stage."""

import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from quantmill.storage import Stamps, requiring_unchanged
from quantmill.tasks.cache.leases import repeating
from quantmill.tasks.cache.shared_store import SharedStore

_PATTERN = "*.safetensors"
_SECONDS_BETWEEN_UPLOADS = 2.0


@contextmanager
def shared_checkpoints(shared: SharedStore, name: str, folder: Path, inputs: Stamps) -> Iterator[None]:
    """Fill `folder` with the checkpoints of the entry `name`, and upload each that is written there meanwhile.

    Uploads run in a thread, so a slow or absent store does not hold up training.
    """
    prefix, uploading = f"{name}.checkpoints", threading.Lock()
    if found := [file for file in shared.files(prefix) if PurePosixPath(file).match(_PATTERN)]:
        # Each builds on those before it, so this host's own must not be mixed in.
        shutil.rmtree(folder)
        folder.mkdir()
        shared.get(prefix, found, folder)
    sent = {file: file.stat().st_mtime_ns for file in folder.glob(_PATTERN) if found}

    def upload() -> None:
        with uploading:
            for written_at, file in sorted((file.stat().st_mtime_ns, file) for file in folder.glob(_PATTERN)):
                if sent.get(file) != written_at:
                    with file.open("rb") as content:  # Once open, it stays whole when training replaces it.
                        with requiring_unchanged(inputs):  # Other hosts trust it for the content in the cache key.
                            pass
                        shared.replace(f"{prefix}/{file.name}", content)
                    sent[file] = written_at

    try:
        with repeating(upload, _SECONDS_BETWEEN_UPLOADS):
            yield
    except BaseException:
        with suppress(Exception):
            upload()
        raise
    with uploading:  # One that ended after the entry's publication would stay in the store.
        pass
