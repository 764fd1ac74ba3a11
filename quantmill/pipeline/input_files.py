"""The data files of a run, which are hashed once and read again by later stages."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from quantmill.data import Split
from quantmill.data.io.folders import list_files
from quantmill.output_ownership import files_of_plan
from quantmill.settings import Settings
from quantmill.storage import Stamps, stamps_of

_LOG_SUFFIXES = (".log", ".out", ".err")
_MAX_LOADER_FILES = 100_000  # A loader may take a few samples from a folder that is too large to list.


def stamp_inputs(settings: Settings, written_to: Sequence[Path] = ()) -> Stamps:
    """Call it before the files are hashed. `output_dir` and `written_to` are skipped inside a data folder."""
    skipped = [folder.resolve() for folder in (Path(settings.output_dir), *written_to)]
    limit = _MAX_LOADER_FILES if settings.data.loader.get("_target_") else None
    files: list[Path] = []
    for given in filter(None, (settings.data.path, settings.eval.path)):
        with suppress(OSError, ValueError):  # The reader says what is wrong with the path.
            files += islice(_files(Path(os.path.expanduser(given)).absolute(), skipped), limit)  # noqa: PTH111
    if settings.export.encodings is not None:
        files += files_of_plan(Path(settings.export.encodings).absolute())
    return stamps_of(files)


def stamps_of_labels(split: Split) -> Stamps:
    """Masks are read again when they are scored, and may lie outside the data's folder."""
    found = (part.source.annotations for part in (split.fit, split.verify))
    return stamps_of([file.absolute() for item in found if item and item.kind == "masks" for file in item.files])


def _files(path: Path, skipped: Sequence[Path]) -> Iterator[Path]:
    if path.is_file():
        yield path
        return
    root = path.resolve()
    inside = tuple(f"{folder.relative_to(root).as_posix()}/" for folder in skipped if root in folder.parents)
    yield from (
        path / name for name in list_files(path) if not (name.startswith(inside) or name.endswith(_LOG_SUFFIXES))
    )
