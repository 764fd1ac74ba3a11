"""Which runtime runs a target's file on this machine, and what that proves."""

import platform
import tempfile
import weakref
from pathlib import Path

import onnx_ir as ir
import onnxruntime as ort

from quantmill.graph import save_onnx
from quantmill.ort_session import Runner, open_session, runner_of, session_options
from quantmill.settings import Target
from quantmill.stages.verify import openvino, tensorrt_engine

_OWN_RUNTIMES = {"openvino": openvino, "tensorrt": tensorrt_engine}
_NOT_RUN = {
    "openvino": "OpenVINO did not run, as it is not installed (pip install openvino)",
    "tensorrt": "TensorRT did not run, as it needs its package and a GPU: the file was checked against its rules",
    "qnn": "QNN did not run: the files in qnn/ hold the same encodings, but were not converted",
}


def runtime_version(target: Target) -> str | None:
    """Name the runtime that times the target's file. None means that it is not at hand, so nothing is timed."""
    if target.runtime in _OWN_RUNTIMES:
        found: str | None = _OWN_RUNTIMES[target.runtime].version()
        return found
    return None if target.runtime == "qnn" else f"ONNX Runtime {ort.__version__}"


def has_own_runtime(target: Target) -> bool:
    """Whether a runtime other than ONNX Runtime runs the file here."""
    return target.runtime in _OWN_RUNTIMES and runtime_version(target) is not None


def open_runner(target: Target, model: Path, threads: int = 0) -> Runner:
    if has_own_runtime(target):
        runner: Runner = _OWN_RUNTIMES[target.runtime].open_runner(model, threads)
        return runner
    return runner_of(open_session(model, session_options(threads=threads)))


def runner_of_variant(target: Target, model: ir.Model) -> Runner:
    """Return the target's own runner for a model that is in no file yet."""
    folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    save_onnx(model, Path(folder.name, "model.onnx"))
    runner = open_runner(target, Path(folder.name, "model.onnx"))
    weakref.finalize(runner, folder.cleanup)  # A runtime may read the file only when it first runs.
    return runner


def is_served_here(target: Target) -> bool:
    """Whether this machine runs the file as its users will. ONNX Runtime's signed activations are for Arm."""
    if target.runtime != "onnxruntime":
        return has_own_runtime(target)
    return not target.activations.signed or platform.machine().lower() in ("aarch64", "arm64")


def what_ran(target: Target) -> str:
    version = runtime_version(target)
    if version is None:
        return f"Scores come from ONNX Runtime {ort.__version__}. {_NOT_RUN[target.runtime]}. No latency is reported."
    if is_served_here(target):
        return f"Scores and latency come from {version}."
    return f"Scores and latency come from {version} on this processor, and not from the hardware of {target.name}."
