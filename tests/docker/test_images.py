"""The entry point and the compose file's builds. `make test-image` builds the image and runs it."""

import os
import subprocess
from pathlib import Path

import pytest
import yaml

DOCKER = Path(__file__).parents[2] / "docker"
SERVICES = yaml.safe_load((DOCKER / "compose.yaml").read_text())["services"]
OWN = {name: service for name, service in SERVICES.items() if service["image"].startswith("quantmill:")}


@pytest.fixture
def started_by(tmp_path):
    """Return the command that the entry point starts for these arguments."""
    for name in ("quantmill", "prefect", "mlflow", "python", "compare"):  # ImageMagick has a `compare`.
        (tmp_path / name).write_text(f'#!/bin/sh\nprintf "%s\\n" {name} "$@"\nexit 3\n')
        (tmp_path / name).chmod(0o755)

    def start(arguments):
        env = {"PATH": f"{tmp_path}{os.pathsep}{os.defpath}"}
        done = subprocess.run([DOCKER / "entrypoint.sh", *arguments], env=env, capture_output=True, text=True)
        assert done.returncode == 3, done.stderr
        return done.stdout.splitlines()

    return start


@pytest.mark.parametrize(
    "arguments",
    [[], ["model.path=/in/my model.onnx", "data.path=*"], ["--help"], ["compare", "a", "b"], ["prefect.onnx"]],
    ids=" ".join,
)
def test_arguments_go_to_quantmill(started_by, arguments):
    assert started_by(arguments) == ["quantmill", *arguments]


def test_whole_commands_run_as_given(started_by, tmp_path):
    worker = list(yaml.safe_load_all((DOCKER / "kubernetes" / "worker.yaml").read_text()))[-1]
    commands = [["prefect", "flow-run", "execute"], ["python", "-m", "prefect.engine"], ["quantmill", "cache"]]
    commands += [worker["spec"]["template"]["spec"]["containers"][0]["args"]]
    commands += [service["command"] for service in OWN.values()]
    assert [started_by(command) for command in commands] == commands
    assert started_by([tmp_path / "python", "-V"]) == ["python", "-V"]


def test_one_service_builds_each_tag_and_none_pulls_it():
    built = [(service["image"], service["build"]["target"]) for service in SERVICES.values() if "build" in service]
    assert built == [("quantmill:cpu", "cpu"), ("quantmill:cuda", "cuda")]
    assert {(service["image"], service["pull_policy"]) for service in OWN.values()} == {
        (tag, "never") for tag, _ in built
    }
    assert [name for name, service in OWN.items() if "build" in service and "profiles" not in service] == ["cpu-worker"]
