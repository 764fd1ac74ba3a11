import shutil
import tempfile
from pathlib import Path

import pytest

from tests.integration.stack import PROGRAMS, Stack


@pytest.fixture(scope="module")
def described():
    """The compose file as docker-compose reads it, with nothing started."""
    if missing := [program for program in PROGRAMS if not shutil.which(program)]:
        pytest.skip(f"Needs {', '.join(missing)} on PATH: conda-forge's postgresql, seaweedfs and docker-compose")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        Path(folder).chmod(0o755)  # PostgreSQL may run as another user.
        yield Stack(Path(folder))


@pytest.fixture(scope="module")
def stack(described):
    try:
        described.up()
        yield described
    finally:
        described.down()
