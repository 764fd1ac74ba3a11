"""Makes the float32 export folder that the later stages map their weights from."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from quantmill.chat.feeds import Feeds
from quantmill.chat.float_graph import read_float
from quantmill.chat.folder import ExportFolder
from quantmill.chat.source import ChatSource
from quantmill.chat.writer import copy_companions
from quantmill.errors import InputError
from quantmill.graph import save_onnx
from quantmill.graph.io.hub import read_config
from quantmill.graph.io.inline_weights import copy_with_external_data
from quantmill.graph.io.validation import checked_skeleton, external_files


def build_float(source: ChatSource, trust: bool, path: Path) -> ExportFolder:
    if source.export is None:
        _run_builder(source.folder, trust, path)
    else:
        for name in source.export.graphs:
            _convert(source.folder / name, path / name)
        copy_companions(source.folder, path)
    built = ExportFolder.at(path)
    Feeds.of(built, built.prompt_graph)
    return built


def _convert(graph: Path, converted: Path) -> None:
    converted.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=converted.parent) as temporary:
        if (skeleton := checked_skeleton(graph)).left_out and not external_files(skeleton.proto, graph):
            # Parsing one large file would take twice its size in memory.
            copy_with_external_data(graph, skeleton, graph := Path(temporary, graph.name))
        save_onnx(read_float(graph), converted, single_file_limit=0)


def _run_builder(checkpoint: Path, trust: bool, path: Path) -> None:
    """In a process of its own, since it changes `sys.path` and holds the whole model."""
    with tempfile.TemporaryDirectory(prefix="quantmill-") as cache:
        places = ["--input", str(checkpoint), "--output", str(path), "--cache_dir", cache]
        options = ["--extra_options", f"hf_remote={str(trust).lower()}", "hf_token=false"]
        # -P keeps the working directory, which may be the model's, off the import path.
        command = [sys.executable, "-P", "-m", "onnxruntime_genai.models.builder", "-p", "fp32", "-e", "cpu"]
        done = subprocess.run(
            [*command, *places, *options],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            env={"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1", **os.environ},
        )
    if done.returncode:
        raise InputError(_explained(checkpoint, done.stderr, done.returncode))


def _explained(checkpoint: Path, log: str, status: int) -> str:
    errors = [line for line in log.splitlines() if line.partition(":")[0].endswith(("Error", "Exception"))]
    cause = errors[-1][:500].rstrip(".") if errors else f"it ended with status {status}"
    if "custom code" in cause:
        return f"{checkpoint} can only be loaded by running its own code. If you trust it, add model.trust=true."
    if cause.startswith("NotImplementedError") or "does not recognize this architecture" in cause:
        architecture = read_config(checkpoint / "config.json")["architectures"][0]
        return (
            f"ONNX Runtime GenAI's builder does not know the architecture {architecture}. Upgrade onnxruntime-genai, "
            "or export the model with Optimum (task text-generation-with-past) and give that folder."
        )
    return (
        f"ONNX Runtime GenAI's builder cannot export {checkpoint}: {cause}. Check its files, and free memory and disk."
    )
