"""The `quantmill` command on a home of its own, and Prefect's and MLflow's servers on 127.0.0.1. Linux only."""

import argparse
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from benchmarks.processes import ROOT, environment
from benchmarks.result_files import RESULTS

_QUIET = {"PREFECT_SERVER_ANALYTICS_ENABLED": "false", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--work", type=lambda text: Path(text).absolute(), default=ROOT / "benchmarks" / ".work")
    parser.add_argument("--results", type=Path, default=RESULTS, help="where the JSON results are written")
    return parser


@dataclass
class Host:
    home: Path
    variables: dict[str, str] = field(default_factory=dict)

    def start(self, *argv: object, module: str = "quantmill") -> subprocess.Popen[bytes]:
        """Start `python -m module`, or plain `python` for no module. Its output replaces MODULE.log."""
        self.home.mkdir(parents=True, exist_ok=True)
        ours = ("PREFECT_", "MLFLOW_", "QUANTMILL_")
        env = {name: value for name, value in environment().items() if not name.startswith(ours)}
        env |= _QUIET | {"MLFLOW_DISABLE_TELEMETRY": "true", "no_proxy": "127.0.0.1"}
        env |= {"QUANTMILL_HOME": str(self.home), "PREFECT_HOME": str(self.home / "own-prefect"), **self.variables}
        command = [sys.executable, *(["-m", module] if module else []), *map(str, argv)]
        with (self.home / f"{module or 'python'}.log").open("w") as log:
            return subprocess.Popen(command, cwd=self.home, env=env, stdout=log, stderr=log, start_new_session=True)

    def seconds(self, *argv: object, module: str = "quantmill", code: int = 0) -> float:
        began = time.perf_counter()
        if self.start(*argv, module=module).wait() != code:
            sys.exit(f"A command failed: see {self.home / (module or 'python')}.log")
        return time.perf_counter() - began

    def example(self) -> list[str]:
        """Return the paths of the built-in model and its data, as settings."""
        folder = self.home / "example"
        if not (folder / "eval.npz").exists():
            from quantmill.example import write_example

            folder.mkdir(parents=True, exist_ok=True)
            write_example(folder)
        return [f"model.path={folder}/model.onnx", f"data.path={folder}/data.npz", f"eval.path={folder}/eval.npz"]


@contextmanager
def serving(host: Host, names: Sequence[str]) -> Iterator[dict[str, str]]:
    """Run "prefect", "mlflow" or both, and yield the variables that point at them."""
    processes, variables = [], {}
    try:
        for name in names:
            with socket.create_server(("127.0.0.1", 0)) as free:
                port = free.getsockname()[1]
            words = ["start", "--no-ui"] if name == "prefect" else ["--workers", "1"]
            processes.append(host.start("server", *words, "--host", "127.0.0.1", "--port", port, module=name))
            url = f"http://127.0.0.1:{port}" + "/api" * (name == "prefect")
            variables["PREFECT_API_URL" if name == "prefect" else "MLFLOW_TRACKING_URI"] = url
        for process, url in zip(processes, variables.values(), strict=True):
            while not _answers(f"{url}/health"):
                if process.poll() is not None:
                    sys.exit(f"A server did not start: see the logs in {host.home}")
                time.sleep(0.3)
        yield variables
    finally:
        for process in processes:
            kill_with_children(process)


def kill_with_children(process: subprocess.Popen[bytes]) -> None:
    for member in [*psutil.Process(process.pid).children(recursive=True), process] if process.poll() is None else []:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


def _answers(url: str) -> bool:
    with suppress(OSError), urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url):
        return True
    return False
