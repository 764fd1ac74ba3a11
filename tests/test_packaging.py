"""What the built wheel holds, and that the command runs from it."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LINKED = ("conf", "flows", "tasks")


def files_in(folder):
    """Return the files under `folder`, not going through links."""
    found = [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]
    return {file.relative_to(folder).as_posix() for file in found if "__pycache__" not in file.parts}


@pytest.fixture(scope="module", params=["with links", "without links"])
def wheel(request, tmp_path_factory):
    """The unpacked wheel, built from a copy so that nothing stale in the checkout can help."""
    folder = tmp_path_factory.mktemp("wheel")
    source = folder / "source"
    for name in ("quantmill", *LINKED):
        shutil.copytree(ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    if request.param == "without links":
        for name in LINKED:  # Where git cannot make a link, it writes the link's target into a plain file.
            (source / "quantmill" / name).unlink()
            (source / "quantmill" / name).write_text(f"../{name}")
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, source]
    built = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert built.returncode == 0, built.stdout + built.stderr
    [file] = folder.glob("*.whl")
    with zipfile.ZipFile(file) as archive:
        archive.extractall(folder / "unpacked")
    return folder / "unpacked"


def test_the_wheel_holds_every_file_of_the_package_and_no_other(wheel):
    expected = files_in(ROOT / "quantmill") - set(LINKED)
    expected |= {f"{name}/{file}" for name in LINKED for file in files_in(ROOT / name)}
    assert {"flows/cli/__init__.py", "conf/config.yaml", "conf/target/academic.yaml", "py.typed"} <= expected
    assert files_in(wheel / "quantmill") == expected


def test_the_wheel_adds_one_top_level_name_and_the_command(wheel):
    [info] = wheel.glob("*.dist-info")
    assert {path.name for path in wheel.iterdir()} == {"quantmill", info.name}
    assert "quantmill = quantmill.flows.cli:main" in (info / "entry_points.txt").read_text()


def test_hydra_finds_the_groups_in_the_wheel(wheel, tmp_path):
    script = (
        "from quantmill.flows.config.composition import compose_settings, hydra_session\n"
        "with hydra_session([], None):\n"
        "    settings = compose_settings(['target=academic', '+experiment=minilm'])\n"
        "print(settings.target.name, settings.data.path, sep='\\n')"
    )
    env = {**os.environ, "PYTHONPATH": str(wheel), "PYTHONDONTWRITEBYTECODE": "1"}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=env, text=True)
    assert printed.splitlines() == ["academic", str(wheel / "quantmill/conf/experiment/sentences.txt")]
