"""The work folder: the peers' environment, the zoo, and each model's samples, files and scores."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from benchmarks.models import ALL_MODELS
from benchmarks.processes import ROOT, Record, environment, kept, run_job, supervise
from benchmarks.result_files import RESULTS

# Any other file may be made for VNNI or for other hardware, so it is scored on kernels that cannot saturate.
_SCORED_ON_OWN_KERNELS = ("float", "quantmill", "saturated")


def parser_for(description: str | None, needs_zoo: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_argument
    if needs_zoo:
        add("--data", type=_absolute, required=True, help="the folder with imagenet/, sst2/, stsb/ and wikitext2/")
        add("--peer-python", type=_absolute, help="a Python with benchmarks/requirements.txt; by default one is made")
    add("--work", type=_absolute, default=ROOT / "benchmarks" / ".work", help="where files and finished steps are kept")
    add("--results", type=_absolute, default=RESULTS, help="where the JSON results are written")
    add("--timeout", type=float, default=900, help="the most seconds for one process")
    return parser


def _absolute(text: str) -> Path:
    return Path(text).absolute()  # To resolve a virtual environment's Python would leave the environment.


@dataclass
class Workspace:
    options: argparse.Namespace

    def __post_init__(self) -> None:
        """Two runs would spoil each other's timings, and ONNX Runtime's scratch files beside the models."""
        self.options.work.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(self.options.work / "lock")
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            sys.exit(f"Another benchmark is running in {self.options.work}. Wait for it to end.")

    @cached_property
    def peer_python(self) -> Path:
        if self.options.peer_python:
            return self.options.peer_python
        folder, requirements = self.options.work / "environment", ROOT / "benchmarks" / "requirements.txt"
        python, stamp = folder / "bin" / "python", folder / "installed.txt"
        if not stamp.exists() or stamp.read_bytes() != requirements.read_bytes():
            for command in (
                [sys.executable, "-m", "venv", folder],
                [python, "-m", "pip", "install", "-r", requirements],
            ):
                if subprocess.run(command).returncode:
                    sys.exit(f"Could not make the peers' environment in {folder}. Give your own with --peer-python.")
            shutil.copyfile(requirements, stamp)
        return python

    def job(self, job: str, path: Path, **arguments: Any) -> Record:
        return run_job(job, path, self.options.timeout, **arguments)

    def settings(self, name: str) -> dict[str, Any]:
        """Return the zoo's settings for a model, which say only where it is and how its data is read."""
        zoo = self.options.work / "zoo"
        file = zoo / name / "arguments.json"
        if not file.exists():
            script = ROOT / "benchmarks" / "zoo" / "prepare.py"
            command = [self.peer_python, script, "--work", zoo, "--data", self.options.data, name]
            if subprocess.run(command, env=environment()).returncode:
                raise StepError(f"{name} could not be fetched or exported.")
        pairs = (argument.split("=", 1) for argument in json.loads(file.read_text(encoding="utf-8")))
        return {key: yaml.safe_load(value) for key, value in pairs}

    def samples(self, name: str, folder: Path, settings: dict[str, Any] | None = None) -> Record:
        """Write a model's batches. `settings` stand in for the zoo's."""
        model, path = ALL_MODELS[name], folder / "samples.json"
        if "failed" in (kept(path) or {}):
            path.unlink()
        as_arrays = model.is_main and settings is None
        arguments = dict(settings=settings or self.settings(name), as_arrays=as_arrays, padded_to=model.padded_to)
        return required(self.job("samples.write", path, folder=folder, **arguments), f"Writing the samples of {name}")

    def quantize(self, name: str, tool: str, samples: Record, folder: Path, **choices: str) -> Record:
        """Have `tool` write model.onnx in `folder`. `choices` are for quantmill."""
        model, path = ALL_MODELS[name], folder / "quantize.json"
        if tool == "quantmill":
            settings = samples["settings"] | choices
            if settings.get("verify") == "none":
                del settings["eval.path"]
            return self.job("ours.quantize", path, settings=settings, output_dir=folder)
        return kept(path) or self.job(
            "peers.quantize",
            path,
            python=self.peer_python,
            tool=tool,
            model=samples["model_for_peers"],
            samples=samples["samples"],
            batch_size=samples["batch_size"],
            output=folder / "model.onnx",
            transformer=model.transformer,
            preprocess=not model.is_main,
        )

    def command(self, settings: dict[str, Any], folder: Path) -> Record:
        """Run the `quantmill` command with an empty store. It writes model.onnx in `folder`."""
        settings = settings | {"output_dir": folder}
        overrides = [f"{key}={json.dumps(value, ensure_ascii=False, default=str)}" for key, value in settings.items()]
        command = [sys.executable, "-m", "quantmill", *overrides]
        with tempfile.TemporaryDirectory(dir=self.options.work, ignore_cleanup_errors=True) as home:
            return supervise(command, folder.with_suffix(".log"), self.options.timeout, QUANTMILL_HOME=home)

    def score(self, name: str, folder: Path, tool: str, file: Path) -> Record:
        """Score a file on the samples in `folder`. The tool "float" must come first."""
        arguments = dict(task=ALL_MODELS[name].score, compared=ALL_MODELS[name].compared, is_source=tool == "float")
        arguments["exact"] = tool not in _SCORED_ON_OWN_KERNELS
        return self.job("scoring.score", folder / tool / "score.json", model=file, folder=folder, **arguments)


class StepError(SystemExit):
    """A step failed that the rest depends on. Uncaught, it ends the benchmark with its message."""


def required(record: Record, what: str) -> Record:
    if "failed" in record:
        raise StepError(f"{what} failed: {record['failed']}")
    return record


def emptied(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder
