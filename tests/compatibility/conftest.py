import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from quantmill.flows.server.api import server_process

FIXTURES = Path(__file__).parent / "60d6c3d"


@pytest.fixture
def released(tmp_path):
    """A copy of the released files, with its own path in place of /released."""
    folder = shutil.copytree(FIXTURES, tmp_path / "released")
    for file in (file for file in folder.rglob("*") if file.is_file()):
        file.write_bytes(file.read_bytes().replace(b"/released", bytes(folder)))
    with closing(sqlite3.connect(folder / "home" / "mlflow.db")) as database:
        database.executescript((folder / "home" / "mlflow.sql").read_text())
    return folder


@pytest.fixture(scope="module")
def prefect_url(tmp_path_factory):
    with server_process(tmp_path_factory.mktemp("prefect")) as read_line:
        port = read_line()
        read_line()
        yield f"http://127.0.0.1:{port}/api"
