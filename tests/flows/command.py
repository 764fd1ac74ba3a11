"""Runs the real command in a process of its own, and reads what it left in MLflow and Prefect."""

import os
import re
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

OUTPUTS = ["config.yaml", "encodings.json", "metrics.json", "model.onnx"]


@dataclass
class Command:
    home: Path
    prefect_url: str | None = None  # None starts the embedded server.

    def start(self, *words, cwd, **variables):
        env = {name: value for name, value in os.environ.items() if not name.startswith(("PREFECT_", "MLFLOW_"))}
        env["QUANTMILL_HOME"] = str(self.home)
        if self.prefect_url:
            env |= {"PREFECT_API_URL": self.prefect_url, "PREFECT_HOME": str(self.home / "prefect-client")}
        command = [sys.executable, "-m", "quantmill", *map(str, words)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
        return subprocess.Popen(
            command, cwd=cwd, env=env | variables, start_new_session=True, preexec_fn=_heed_ctrl_c, **pipes
        )

    def run(self, *words, cwd, code=0, **variables):
        with self.start(*words, cwd=cwd, **variables) as process:
            stdout, stderr = process.communicate()
        assert process.returncode == code, stdout + stderr
        return subprocess.CompletedProcess(words, code, stdout, stderr)

    @property
    def mlflow(self):
        from mlflow import MlflowClient

        return MlflowClient(f"sqlite:///{self.home / 'mlflow.db'}")

    def runs(self):
        """Return the MLflow runs, oldest first."""
        experiment = self.mlflow.get_experiment_by_name("quantmill").experiment_id
        return self.mlflow.search_runs([experiment], order_by=["start_time ASC"])

    def prefect_rows(self, query):
        with closing(sqlite3.connect(self.home / "prefect" / "prefect.db")) as database:
            return database.execute(query).fetchall()


def _heed_ctrl_c():
    """Tests that a script starts in the background inherit an ignored SIGINT, and would hand it on."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def stages(stdout, how):
    """Return the stages whose line says `how`: computed or reused."""
    return re.findall(rf"^(\w+) +{how}\b", stdout, re.MULTILINE)


def noise(stderr):
    return [line for line in stderr.splitlines() if not line.startswith("warning: ")]


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}
