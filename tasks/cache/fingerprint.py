"""What a stage's result depends on besides its inputs and settings: the code, the libraries and the machine."""

import os
import platform
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import quantmill
from quantmill.storage import file_digest, json_digest

_COMPUTING = ("torch", "numpy", "onnx", "onnx-ir", "onnxscript", "onnxruntime", "onnxruntime-gpu", "safetensors")
_READING: tuple[str, ...] = ("pillow", "pyarrow", "scikit-learn", "scipy", "soundfile", "tokenizers")
_READING += ("jiwer", "pycocotools", "sacrebleu")
_ORCHESTRATING = ("quantmill", "hydra-core", "mlflow", "prefect")


def package_versions() -> dict[str, str]:
    return {"python": platform.python_version(), **_versions(_COMPUTING + _READING), **_versions(_ORCHESTRATING)}


@cache
def engine_digest() -> str:
    """Return a hash of the source of the engine and the tasks, and of the versions of what they compute with."""
    folders = Path(quantmill.__file__).parent, Path(__file__).parents[1]
    # The CPU and CUDA builds of one release, 2.13.0+cpu and 2.13.0, must be able to work on one run.
    releases = {name: number.partition("+")[0] for name, number in _versions(_COMPUTING + _READING).items()}
    return json_digest([[source_digest(folder) for folder in folders], releases])


def source_digest(package: Path) -> str:
    """Hash the modules of `package`, but for the orchestration, which is linked in a checkout and copied in a wheel."""
    names = [file.relative_to(package) for file in package.rglob("*.py")]
    kept = [name for name in names if name.parts[0] not in ("conf", "flows", "tasks")]
    return json_digest({name.as_posix(): file_digest(package / name) for name in kept})


@cache
def processor() -> str:
    """Describe the processor well enough that a latency measured on another is never reused."""
    facts = [platform.machine(), platform.processor() or platform.node(), str(os.cpu_count())]
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text(encoding="utf-8").splitlines()
        facts[1:2] = sorted(
            {line for line in lines if line.startswith(("model name", "flags", "CPU part", "Features"))}
        )
    return "\n".join(facts)


@cache
def _versions(packages: tuple[str, ...]) -> dict[str, str]:
    found = {}
    for package in packages:
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found
