"""Has a Hugging Face checkpoint exported to ONNX, in a process of its own: the exporter patches torch as it runs."""

import os
import shutil
import subprocess
import sys
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from quantmill.errors import InputError
from quantmill.graph.io.model_folder import ModelFolder, open_folder

_FIRST_WITH_EXPORTER = 5, 27
_REMEDY = "Export it with Optimum or torch.onnx, and give that folder or file."


def exporter_version() -> str:
    try:
        found = version("transformers")
    except PackageNotFoundError:
        found = "0.0"
    if tuple(map(int, found.split(".")[:2])) < _FIRST_WITH_EXPORTER:
        raise InputError(
            "A checkpoint is exported by transformers 5.27 or newer, which is not installed. In quantmill's folder, "
            "run `pip install '.[export]'`."
        )
    return found


def export_checkpoint(checkpoint: ModelFolder, location: str, trust: bool, path: Path) -> ModelFolder:
    """Write the graphs into `path`, beside copies of the tokenizer and the configs."""
    exporter_version()
    for name, file in checkpoint.companions().items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, path / name)
    # -P keeps the working directory, which may be the model's, off the import path.
    command = [sys.executable, "-P", "-m", "quantmill.graph.io.transformers_export", str(checkpoint.path), str(path)]
    done = subprocess.run(
        [*command, *["--trust"] * trust],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        env={"HF_HUB_DISABLE_TELEMETRY": "1", **os.environ},
    )
    if done.returncode:
        raise InputError(_explained(location, done.stdout, done.returncode))
    return open_folder(str(path))


def _explained(location: str, output: str, status: int) -> str:
    """The exporting process prints its failure last."""
    _, found, cause = output.rpartition("failed: ")
    cause = " ".join(cause.split())[:400].rstrip(".") if found else f"it ended with status {status}"
    if "custom code" in cause:
        return f"{location} can only be loaded by running its own code. If you trust it, add model.trust=true."
    if " requires the " in cause and (words := cause.partition(" requires the ")[2].split()):
        return f"transformers needs {words[0]} to load {location}. Run `pip install {words[0].lower()}`."
    return f"transformers cannot export {location}: {cause}. {_REMEDY}"
