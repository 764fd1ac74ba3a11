"""The flow `quantmill`, called from a user's own code."""

import os
import subprocess
import sys
from unittest import mock

import pytest

from quantmill.errors import InputError
from quantmill.pipeline.gates import GateError

pytestmark = pytest.mark.slow


@pytest.fixture
def quantize(command, tmp_path, monkeypatch):
    from prefect.settings import PREFECT_API_URL, temporary_settings

    from quantmill.flows.quantize import quantize

    monkeypatch.chdir(tmp_path)
    with (
        mock.patch.dict(os.environ, command.environment(), clear=True),
        temporary_settings({PREFECT_API_URL: command.prefect_url}),
    ):
        yield quantize


def test_a_partial_config_gives_what_the_command_gives(quantize, command, tiny, tmp_path):
    paths = dict(word.split("=") for word in tiny[:3])
    result = quantize(paths | {"train": "lsq", "train.steps": 2, "verify": {"method": "none"}})
    saved = (tmp_path / "out" / "config.yaml").read_text()
    assert (result.model_path, result.run_id) == (tmp_path / "out" / "model.onnx", command.runs()[-1].info.run_id)
    done = command.call(*tiny[:3], "train=lsq", "train.steps=2", "verify=none", cwd=tmp_path)
    assert (tmp_path / "out" / "config.yaml").read_text() == saved
    assert "computed" not in done.stdout


def test_a_missed_gate_names_the_state_and_is_raised_to_the_caller(quantize, tiny):
    words = [*tiny, "verify=none", "gate.max_size_mb=1e-9"]
    state = quantize(overrides=words, return_state=True)
    assert (state.is_failed(), state.name, state.message[:16]) == (True, "GateMissed", "gate.max_size_mb")
    with pytest.raises(GateError) as miss:
        quantize(overrides=words)
    assert miss.value.result.missed == [state.message] and miss.value.result.model_path.exists()


def test_bad_input_is_raised_to_the_caller(quantize):
    with pytest.raises(InputError, match="Did you mean lsq"):
        quantize({"train": "lsqq"})


def test_prefect_is_set_up_even_if_the_user_imported_it_first(tmp_path):
    program = """
from prefect import flow, settings
from quantmill import tasks
found = settings.get_current_settings()
print(found.server.analytics_enabled, found.cloud.enable_orchestration_telemetry)
print(found.server.ephemeral.startup_timeout_seconds)
"""
    env = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
    env |= {"PREFECT_HOME": str(tmp_path), "DO_NOT_TRACK": "1"}
    assert subprocess.check_output([sys.executable, "-c", program], env=env).split() == [b"False", b"False", b"180"]
