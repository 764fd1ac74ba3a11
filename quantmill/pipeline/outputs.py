"""Writing a run's results into `output_dir`, without harm to what is there."""

import json
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from quantmill.errors import InputError
from quantmill.output_ownership import (
    ARRAYS,
    ENCODINGS,
    EXTRA_DIGESTS,
    MODEL_NAME,
    STAGING_PREFIX,
    earlier_extra_files,
    own_files,
    require_own,
)
from quantmill.settings import Settings
from quantmill.settings.saved_config import as_yaml
from quantmill.storage import file_digest, write_versioned_json

_DATA_FILE = "model.onnx.data"
_MODEL = (_DATA_FILE, "model.onnx", ARRAYS)
_RECORDS = (ENCODINGS, "config.yaml", "metrics.json", "report.html")


@dataclass(frozen=True)
class Mirror:
    """What `output_dir` takes over from a source that is a folder with one graph."""

    graph: str = "model.onnx"
    companions: Mapping[str, Path] = field(default_factory=dict)


def check_output_dir(settings: Settings, extra_files: Sequence[str] = ()) -> None:
    """Refuse a folder that is not writable, or in which the results would replace anything but earlier results.

    `extra_files` are the backend's. The command's first check leaves them out, as a backend is slow to import.
    """
    output_dir = Path(settings.output_dir)
    for folder in dict.fromkeys([output_dir, *((output_dir / name).parent for name in extra_files)]):
        try:
            existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
            with tempfile.TemporaryFile(dir=existing):
                pass
        except OSError as error:
            raise _unwritable(folder, error) from error
    if settings.model.path is not None:
        _protect_model(output_dir, settings.model.path)
    # Only the export shows whether there is a model.onnx.data or an encodings.safetensors.
    require_own(output_dir, [*_MODEL, *_RECORDS, *extra_files])


def _protect_model(output_dir: Path, model: str) -> None:
    """The float model may itself be an earlier output: qnn/model.onnx is one."""
    replaced = [(output_dir / name).resolve() for name in (*_MODEL, *earlier_extra_files(output_dir))]
    file = Path(os.path.expanduser(model))  # noqa: PTH111 (pathlib raises on an unknown user)
    if file.resolve() in replaced:
        raise InputError(f"The result would overwrite the float model {model}. Choose another output_dir.")
    weights = file.parent / _DATA_FILE  # A model that was renamed keeps its weights under their old name.
    if weights.resolve() in replaced and weights.is_file() and _mentions(file, _DATA_FILE):
        raise InputError(f"The result would replace {weights}, the float model's weights. Choose another output_dir.")


def _mentions(file: Path, text: str) -> bool:
    try:
        return text.encode() in file.read_bytes()
    except OSError:  # Opening the model will say what is wrong with it.
        return False


def write_outputs(
    output_dir: Path,
    export_folder: Path,
    metrics: Mapping[str, float],
    settings: Settings,
    report: str | None = None,
    extra_files: Sequence[str] = (),
    mirror: Mirror | None = None,
) -> list[Path]:
    """Write every file beside its place first, and only then rename, so that a failure leaves the old ones whole."""
    texts = {
        "config.yaml": as_yaml(settings),
        "metrics.json": json.dumps(dict(metrics), indent=1, allow_nan=False) + "\n",
    }
    texts |= {} if report is None else {"report.html": report}
    try:
        output_dir.mkdir(parents=True, exist_ok=True)
        staging = Path(tempfile.mkdtemp(prefix=STAGING_PREFIX, dir=output_dir))
        try:
            staged = _stage(staging, export_folder, extra_files, texts, mirror or Mirror())
            require_own(
                output_dir, {*_MODEL, *_RECORDS, *extra_files, *staged}
            )  # Again, as the run may have taken hours.
            stale = own_files(output_dir, sorted({*_MODEL, *earlier_extra_files(output_dir)} - set(staged)))
            for name in staged:
                (output_dir / name).parent.mkdir(parents=True, exist_ok=True)
        except BaseException:
            shutil.rmtree(staging, ignore_errors=True)
            raise
        # If this is interrupted, the old and the staged encodings.json between them list every model file.
        for name in (name for name in staged if name not in _RECORDS):
            (staging / name).replace(output_dir / name)
        for name in stale:
            (output_dir / name).unlink(missing_ok=True)
        for name in (name for name in staged if name in _RECORDS):
            (staging / name).replace(output_dir / name)
        shutil.rmtree(staging)
    except OSError as error:
        raise _unwritable(output_dir, error) from error
    return list(dict.fromkeys(output_dir / Path(name).parts[0] for name in staged))


def _stage(
    folder: Path, export_folder: Path, extra_files: Sequence[str], texts: Mapping[str, str], mirror: Mirror
) -> list[str]:
    renamed = {"model.onnx": mirror.graph, _DATA_FILE: Path(mirror.graph).with_name(_DATA_FILE).as_posix()}
    files = {renamed.get(name, name): export_folder / name for name in (*_MODEL, ENCODINGS, *extra_files)}
    files = {name: file for name, file in files.items() if file.exists()} | dict(mirror.companions)
    for name, file in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, folder / name)
    own, names = {*_MODEL, ENCODINGS} & files.keys(), list(files)
    if "export.json" in mirror.companions and (empty := f"{mirror.graph}.data") not in files:
        (folder / empty).touch()  # transformers asks for it, even if the graph does not.
        names.append(empty)
    if digests := {name: file_digest(folder / name) for name in names if name not in own}:
        encodings = json.loads((folder / ENCODINGS).read_bytes()) | {EXTRA_DIGESTS: digests}
        encodings |= {MODEL_NAME: mirror.graph} if mirror.graph != "model.onnx" else {}
        write_versioned_json(folder / ENCODINGS, encodings.pop("format_version"), encodings)
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8", errors="replace")  # A sample's file name may be any bytes.
    return [*names, *texts]


def _unwritable(output_dir: Path, error: OSError) -> InputError:
    return InputError(
        f"Cannot write to output_dir {output_dir}: {error.strerror}. Choose a folder that you can write to."
    )
