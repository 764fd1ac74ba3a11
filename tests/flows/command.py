"""Runs the real command, and reads what it left in MLflow and Prefect."""

import io
import os
import re
import signal
import sqlite3
import subprocess
import sys
from contextlib import chdir, closing, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

from quantmill.flows.cli import main
from quantmill.flows.server.api import drain
from quantmill.tasks.environment import quiet_dependencies

OUTPUTS = ["config.yaml", "encodings.json", "metrics.json", "model.onnx"]


@dataclass
class Command:
    home: Path
    prefect_url: str | None = None  # None starts the embedded server.
    variables: dict[str, str] = field(default_factory=dict)
    prefix: tuple[str, ...] = ()  # A program that starts the command.
    options: tuple[str, ...] = ()  # Python's own.

    def start(self, *words, cwd):
        command = [*self.prefix, sys.executable, *self.options, "-m", "quantmill", *map(str, words)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
        return subprocess.Popen(
            command, cwd=cwd, env=self.environment(), start_new_session=True, preexec_fn=_heed_ctrl_c, **pipes
        )

    def run(self, *words, cwd, code=0):
        with self.start(*words, cwd=cwd) as process:
            stdout, stderr = process.communicate()
        assert process.returncode == code, stdout + stderr
        return subprocess.CompletedProcess(words, code, stdout, stderr)

    def call(self, *words, cwd, code=0):
        """Like `run`, but in this process, which spares the imports. It needs a running Prefect server."""
        stdout, stderr, handler = io.StringIO(), io.StringIO(), signal.getsignal(signal.SIGTERM)
        with mock.patch.dict(os.environ, self.environment(), clear=True), chdir(cwd):
            quiet_dependencies()
            from prefect import settings

            login = self.variables.get("PREFECT_API_AUTH_STRING")
            server = {settings.PREFECT_API_URL: self.prefect_url, settings.PREFECT_API_AUTH_STRING: login}
            with settings.temporary_settings(server), redirect_stdout(stdout), redirect_stderr(stderr):
                found = main(list(map(str, words)))
                drain()
        signal.signal(signal.SIGTERM, handler)
        assert found == code, stdout.getvalue() + stderr.getvalue()
        return subprocess.CompletedProcess(words, code, stdout.getvalue(), stderr.getvalue())

    def environment(self):
        own = ("PREFECT_", "MLFLOW_", "QUANTMILL_", "AWS_")
        env = {name: value for name, value in os.environ.items() if not name.startswith(own)}
        env["QUANTMILL_HOME"] = str(self.home)
        if self.prefect_url:
            env |= {"PREFECT_API_URL": self.prefect_url, "PREFECT_HOME": str(self.home / "prefect-client")}
        return env | self.variables

    @property
    def mlflow(self):
        from mlflow import MlflowClient

        return MlflowClient(self.variables.get("MLFLOW_TRACKING_URI", f"sqlite:///{self.home / 'mlflow.db'}"))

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
    """The report names its own folder, so it differs between runs that are otherwise the same."""
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.name != "report.html"}
