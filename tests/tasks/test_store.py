import json
import logging
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from quantmill.tasks.cache import store as store_module
from quantmill.tasks.cache.fingerprint import source_digest
from quantmill.tasks.cache.store import Store


class Counting:
    def __init__(self):
        self.calls = 0

    def __call__(self, folder):
        self.calls += 1
        (folder / "inner").mkdir()
        (folder / "inner" / "result.bin").write_bytes(b"result")
        return "did it"


def test_a_result_is_built_once(tmp_path):
    build = Counting()
    first = Store(tmp_path).fetch("stage", {"a": 1, "b": [2]}, build)
    second = Store(tmp_path).fetch("stage", {"b": [2], "a": 1}, build)
    assert (build.calls, first.reused, second.reused) == (1, False, True)
    assert (second.folder, second.summary) == (first.folder, "did it")
    assert json.loads((first.folder / "entry.json").read_text())["format_version"] == 2


def test_the_stage_its_inputs_and_the_engine_are_all_in_the_key(tmp_path, monkeypatch):
    store, build = Store(tmp_path), Counting()
    entries = [store.fetch(stage, {"a": a}, build) for stage, a in [("one", 1), ("one", 2), ("two", 1)]]
    monkeypatch.setattr(store_module, "engine_digest", lambda: "edited")
    entries.append(store.fetch("one", {"a": 1}, build))
    assert len({entry.key for entry in entries}) == build.calls == 4


def test_the_source_hash_follows_the_engine_and_not_the_command_line(tmp_path):
    for name in ("stages/export.py", "flows/cli/__init__.py"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("a = 1")
    before = source_digest(tmp_path)
    (tmp_path / "flows/cli/__init__.py").write_text("a = 2")
    assert source_digest(tmp_path) == before
    (tmp_path / "stages/export.py").write_text("a = 2")
    assert source_digest(tmp_path) != before


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("inner/result.bin", None),
        ("inner/result.bin", b"resulT"),
        ("stray.bin", b""),
        ("entry.json", None),
        ("entry.json", b'{"format_ver'),
        ("entry.json", b"[]"),
        ("entry.json", b'{"format_version": 1}'),
    ],
)
def test_a_damaged_entry_is_built_again(tmp_path, name, content):
    store, build = Store(tmp_path), Counting()
    file = store.fetch("stage", {}, build).folder / name
    file.unlink() if content is None else file.write_bytes(content)
    entry = store.fetch("stage", {}, build)
    assert not entry.reused
    assert (entry.folder / "inner/result.bin").read_bytes() == b"result"
    assert store.fetch("stage", {}, build).reused


def test_a_failed_build_leaves_nothing(tmp_path):
    def failing(folder):
        (folder / "half.bin").write_bytes(b"half")
        raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        Store(tmp_path).fetch("stage", {}, failing)
    assert not [path for path in (tmp_path / "stage").iterdir() if path.is_dir()]


def test_a_killed_build_frees_its_lock_and_its_work_is_not_used(tmp_path):
    script = (
        "import pathlib, sys\n"
        "from quantmill.tasks.cache.store import Store\n"
        "def build(folder):\n"
        "    (folder / 'half.bin').write_bytes(b'half'); print('building', flush=True); sys.stdin.read()\n"
        "Store(pathlib.Path(sys.argv[1])).fetch('stage', {}, build)"
    )
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as p:
        assert p.stdout.readline().strip() == b"building"
        p.kill()
    assert not Store(tmp_path).fetch("stage", {}, Counting()).reused
    assert not list(tmp_path.rglob("half.bin"))


def test_a_second_run_waits_for_the_first_and_reuses_its_result(tmp_path, caplog):
    build, building, waiting = Counting(), threading.Event(), threading.Event()

    def slow(folder):
        building.set()
        waiting.wait(60)
        return build(folder)

    caplog.set_level(logging.INFO, "quantmill")
    caplog.handler.addFilter(notice := lambda record: waiting.set() or True)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(Store(tmp_path).fetch, "stage", {}, slow)
        building.wait(60)
        second = Store(tmp_path).fetch("stage", {}, build)
    caplog.handler.removeFilter(notice)
    assert (build.calls, first.result().reused, second.reused) == (1, False, True)
    assert "Waiting for another run" in caplog.text


def test_a_reused_stage_warns_as_it_did_when_it_was_computed(tmp_path, caplog):
    def build(folder):
        logging.getLogger("quantmill.engine").warning("%d%% of the values are constant", 90)
        return ""

    for _ in range(2):
        Store(tmp_path).fetch("stage", {}, build)
    assert caplog.messages == ["90% of the values are constant"] * 2
