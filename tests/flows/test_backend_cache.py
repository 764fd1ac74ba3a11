"""A third-party backend's code is in the cache keys of the stages that use it."""

import shutil
from pathlib import Path

import pytest

from tests.flows.command import stages


@pytest.mark.slow
def test_an_edit_of_the_backend_reruns_the_stages_that_use_it(command, tiny, tmp_path):
    file = Path(shutil.copy(Path(__file__).parents[2] / "examples" / "own_backend.py", tmp_path))
    arguments = *tiny, "target=npu-pow2", "target.runtime=own_backend.Reference", "verify=none", "output_dir=out"
    command.run(*arguments, cwd=tmp_path)
    assert not stages(command.run(*arguments, cwd=tmp_path).stdout, "computed")
    file.write_text(file.read_text().replace("layers.json", "ops.json"))
    stdout = command.run(*arguments, cwd=tmp_path).stdout
    assert {"dispatch", "export"} <= set(stages(stdout, "computed")) and "load" in stages(stdout, "reused")
    assert [file.name for file in (tmp_path / "out" / "reference").iterdir()] == ["ops.json"]
