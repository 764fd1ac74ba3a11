"""How pytest-xdist shares the tests out: a file stays on one worker, with its fixtures, and the longest go first."""

import gc
import os
import tempfile

import pytest

# Some tests import Prefect into this process, and it must not make itself at home in the user's folder.
_PREFECT_HOME = tempfile.TemporaryDirectory(prefix="prefect-")
os.environ["PREFECT_HOME"] = _PREFECT_HOME.name

_LONGEST_FIRST = ["flows", "integration"]  # Each of these folders has servers, which its files share.
_SERVERS = {"first", "prefect_url", "stack"}  # Fixtures that start one, which makes a test slow.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        folder = item.path.parent.name
        if _SERVERS.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)
        item.add_marker(pytest.mark.xdist_group(folder if folder in _LONGEST_FIRST else f"{folder}.{item.path.stem}"))
    items.sort(key=lambda item: [*_LONGEST_FIRST, item.path.parent.name].index(item.path.parent.name))


def pytest_collection_finish():
    """Loading and export collect garbage, which would walk all that the tests have imported, each time."""
    gc.collect()
    gc.freeze()
