from types import SimpleNamespace

import pytest

from quantmill.flows.server.api import server_process
from tests.flows.command import Command
from tests.flows.tiny import write_tiny


@pytest.fixture(scope="session")
def first(tmp_path_factory):
    """The example, run as a new user runs it: a new home, and the embedded server."""
    command, folder = Command(tmp_path_factory.mktemp("state") / "new home"), tmp_path_factory.mktemp("first")
    done = command.run("train=lsq", "train.steps=20", "model.name=digits", cwd=folder)
    return SimpleNamespace(command=command, folder=folder, done=done, run=command.runs()[0])


@pytest.fixture(scope="session")
def prefect_url(first):
    """A running server, which spares each further command the start of its own."""
    with server_process(first.command.home / "prefect") as read_line:
        port = read_line()
        read_line()
        yield f"http://127.0.0.1:{port}/api"


@pytest.fixture(scope="session")
def prefect_api(prefect_url):
    """Prefect's HTTP client, which retries the 503 that the server answers while SQLite is busy."""
    from prefect.client.base import PrefectHttpxSyncClient

    with PrefectHttpxSyncClient(base_url=prefect_url, trust_env=False, timeout=60, raise_on_all_errors=False) as api:
        yield api


@pytest.fixture
def command(first, prefect_url):
    return Command(first.command.home, prefect_url)


@pytest.fixture(scope="session")
def example(first):
    """The folder of the example's model.onnx, data.npz and eval.npz."""
    [model] = (first.command.home / "store" / "example").glob("*/model.onnx")
    return model.parent


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The words for a quick run."""
    return [*write_tiny(tmp_path_factory.mktemp("tiny")), "calibration=minmax", "refine=none"]
