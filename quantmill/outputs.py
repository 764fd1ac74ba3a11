"""Writing a run's results into `output_dir`, without harm to what is there."""

import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from quantmill.errors import InputError
from quantmill.settings import Settings
from quantmill.settings.saving import as_yaml

_DATA_FILE = "model.onnx.data"
_EXPORTED = (_DATA_FILE, "model.onnx", "encodings.json")
_FOR_QNN = ("qnn/model.onnx.data", "qnn/model.onnx", "qnn/encodings-0.6.1.json", "qnn/encodings-1.0.0.json")


def check_writable(output_dir: Path, model: str | None = None) -> None:
    """Refuse a folder that cannot take the results, or in which they would replace the float `model`."""
    try:
        existing = next(folder for folder in (output_dir, *output_dir.absolute().parents) if os.path.lexists(folder))
        with tempfile.TemporaryFile(dir=existing):
            pass
    except OSError as error:
        raise _unwritable(output_dir, error) from error
    for name in (*_EXPORTED, "metrics.json", "config.yaml", "report.html"):
        if (output_dir / name).is_dir():
            raise InputError(f"{output_dir / name} is a folder, where a file must go. Choose another output_dir.")
    replaced = [(output_dir / name).resolve() for name in (*_EXPORTED, *_FOR_QNN)]
    if model is None:
        return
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


def publish(
    output_dir: Path, export_folder: Path, metrics: Mapping[str, float], settings: Settings, report: str | None = None
) -> list[Path]:
    """Write every file beside its place first, and only then rename, so that a failure leaves the old ones whole."""
    try:
        output_dir.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=output_dir) as temporary:
            staged = _stage(Path(temporary), export_folder, metrics, settings, report)
            # An earlier run's encodings show that qnn/ is not a folder of the user's own.
            earlier = [*_EXPORTED, *(_FOR_QNN if (output_dir / _FOR_QNN[-1]).is_file() else ())]
            for name in staged:
                (output_dir / name).parent.mkdir(exist_ok=True)
            for name in staged:
                Path(temporary, name).replace(output_dir / name)
        for name in set(earlier) - set(staged):
            (output_dir / name).unlink(missing_ok=True)
    except OSError as error:
        raise _unwritable(output_dir, error) from error
    return list(dict.fromkeys(output_dir / Path(name).parts[0] for name in staged))


def _stage(
    folder: Path, export_folder: Path, metrics: Mapping[str, float], settings: Settings, report: str | None
) -> list[str]:
    names = [name for name in (*_EXPORTED, *_FOR_QNN) if (export_folder / name).exists()]
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(export_folder / name, folder / name)
    texts = {
        "config.yaml": as_yaml(settings),
        "metrics.json": json.dumps(dict(metrics), indent=1, allow_nan=False) + "\n",
        **({} if report is None else {"report.html": report}),
    }
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8", errors="replace")  # A sample's file name may be any bytes.
    return [*names, *texts]


def _unwritable(output_dir: Path, error: OSError) -> InputError:
    return InputError(
        f"Cannot write to output_dir {output_dir}: {error.strerror}. Choose a folder that you can write to."
    )
