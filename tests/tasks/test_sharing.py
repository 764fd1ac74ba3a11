"""The shared store, pruning beside running jobs, and sharing a host's GPUs."""

import json
import math
import os
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from quantmill.errors import InputError
from quantmill.flows.cli.cache import show_cache
from quantmill.tasks.cache import workspaces
from quantmill.tasks.cache.checkpoints import shared_checkpoints
from quantmill.tasks.cache.eviction import list_entries, prune, remove_local
from quantmill.tasks.cache.shared_store import SharedStore
from quantmill.tasks.cache.store import Store, checkpoints_beside
from quantmill.tasks.tracking.mlflow_spool import Spool
from quantmill.tasks.workers import devices
from quantmill.tasks.workers.curves import CurveReader, CurveWriter


@pytest.fixture(autouse=True)
def _a_home(tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTMILL_HOME", str(tmp_path))
    monkeypatch.setenv("QUANTMILL_LEASE_SECONDS", "2")
    monkeypatch.delenv("QUANTMILL_STORE", raising=False)


@pytest.fixture
def host(tmp_path):
    return lambda name: Store(tmp_path / name, SharedStore(str(tmp_path / "shared [1]")))


def writing(content):
    return lambda folder: str((folder / "a*[b].bin").write_bytes(content))


def test_a_second_host_gets_the_first_ones_result(host):
    host("a").fetch("stage", {}, writing(b"first"))
    entry = host("b").fetch("stage", {}, writing(b"second"))
    assert (entry.reused, (entry.folder / "a*[b].bin").read_bytes()) == (True, b"first")


@pytest.mark.parametrize("damage", ["content", "absent", "escape"])
def test_a_damaged_shared_entry_is_built_again(host, damage, tmp_path):
    folder = tmp_path / "shared [1]" / "stage" / host("a").fetch("stage", {}, writing(b"first")).key
    manifest = json.loads((folder / "entry.json").read_text())
    if damage == "escape":
        (folder.parent / "outside").write_bytes(b"first")
        (folder / "entry.json").write_text(
            json.dumps(manifest | {"files": {"../outside": manifest["files"]["a*[b].bin"]}})
        )
    else:
        (folder / "a*[b].bin").unlink() if damage == "absent" else (folder / "a*[b].bin").write_bytes(b"firsT")
    assert not host("b").fetch("stage", {}, writing(b"second")).reused
    assert (host("a").fetch("stage", {}, writing(b"third")).folder / "a*[b].bin").read_bytes() == b"second"


def test_a_host_waits_for_a_live_builder_and_not_for_a_dead_one(host, tmp_path):
    building = threading.Event()

    def slow(folder):
        building.set()
        time.sleep(3)  # Longer than a lease.
        return "slow"

    with ThreadPoolExecutor() as pool:
        pool.submit(host("a").fetch, "stage", {}, slow)
        building.wait(60)
        assert host("b").fetch("stage", {}, writing(b"")).summary == "slow"
    (tmp_path / "shared [1]" / f"{host('b').name('stage', {'other': 1})}.lease").write_bytes(b"dead")
    assert not host("b").fetch("stage", {"other": 1}, writing(b"")).reused


def test_checkpoints_outlive_a_failed_build_and_go_when_it_succeeds(tmp_path):
    def build(folder):
        progress = checkpoints_beside(folder) / "step"
        if not progress.exists():
            progress.write_text("7")
            raise KeyboardInterrupt
        return progress.read_text()

    with pytest.raises(KeyboardInterrupt):
        Store(tmp_path).fetch("train", {}, build)
    assert Store(tmp_path).fetch("train", {}, build).summary == "7"
    assert not list(tmp_path.rglob("step"))


def test_pruning_takes_the_least_recently_used_and_spares_what_a_run_holds(tmp_path, capsys):
    root = tmp_path / "store"
    folders = [Store(root).fetch("stage", {"n": n}, writing(bytes(10**5))).folder for n in range(4)]
    (root / "stage" / "notes.txt").write_text("not ours")
    with workspaces.workspace() as workspace:
        Store(root, workspace=workspace).fetch("stage", {"n": 0}, writing(b""))
        for folder, days in zip(folders, (9, 8, 2, 1), strict=True):
            for file in folder.iterdir():
                os.utime(file, (time.time() - days * 86400,) * 2)
        show_cache("7d", None)
        assert [folder.exists() for folder in folders] == [True, False, True, True]
        assert "Removed 1 entries, 0.1 MB. Others are in use." in capsys.readouterr().out
    Store(root).fetch("stage", {"n": 0}, writing(b""))
    show_cache(None, "250kB")
    assert [folder.exists() for folder in folders] == [True, False, False, True]

    def prune_all(folder):
        (folder / "half").write_bytes(b"half")
        return str(len(prune(list_entries(str(root)), lambda entry: remove_local(root, entry), math.inf, 0)))

    assert Store(root).fetch("stage", {}, prune_all).summary == "1", "the draft in the making must stay"
    assert (root / "stage" / "notes.txt").exists()
    with pytest.raises(InputError, match="number and its unit"):
        show_cache("30", None)


def test_stages_take_different_gpus_and_wait_when_all_are_taken():
    names = [f"test-{uuid.uuid4()}-{index}" for index in range(2)]

    def third():
        with devices.first_free(names) as position:
            return position

    with ThreadPoolExecutor() as pool, devices.first_free(names) as one:
        with devices.first_free(names) as other:
            waiting = pool.submit(third)
            with pytest.raises(TimeoutError):
                waiting.result(0.5)
        assert (one, other, waiting.result(60)) == (0, 1, 1)


def interrupted_training(store, folder, content, inputs=None):
    """Return the checkpoints that it started from."""
    folder.mkdir(exist_ok=True)
    with suppress(KeyboardInterrupt), shared_checkpoints(store.shared, store.name("train", {}), folder, inputs or {}):
        found = {file.name: file.read_text() for file in folder.iterdir()}
        (folder / "from-step-0.safetensors").write_text(content)
        raise KeyboardInterrupt
    return found


def test_another_host_starts_from_the_shared_checkpoints_and_not_from_its_own(host, tmp_path):
    assert interrupted_training(host("a"), tmp_path / "of a", "first") == {}
    assert interrupted_training(host("b"), tmp_path / "of b", "second") == {"from-step-0.safetensors": "first"}
    (tmp_path / "of a" / "from-step-9.safetensors").write_text("builds on the first")
    assert interrupted_training(host("a"), tmp_path / "of a", "third") == {"from-step-0.safetensors": "second"}
    host("b").fetch("train", {}, lambda draft: checkpoints_beside(draft).name)
    assert not list((tmp_path / "shared [1]").rglob("*.checkpoints"))


def test_a_checkpoint_is_not_shared_once_an_input_has_changed(host, tmp_path):
    (data := tmp_path / "data.npz").touch()
    interrupted_training(host("a"), tmp_path / "of a", "of other data", {data: (0,)})
    assert interrupted_training(host("b"), tmp_path / "of b", "") == {}


def test_a_workers_curve_arrives_once_though_it_fails_and_repeats_itself(host, tmp_path):
    shared, reader = host("a").shared, CurveReader(spool := Spool())
    for losses in ([3.0, math.nan], [3.0, math.nan, 1.0]):
        writer = CurveWriter(shared, run := str(uuid.uuid4()))
        with suppress(MemoryError), writer.streaming():
            for step, loss in enumerate(losses):
                writer.log_metrics({"loss": loss}, step)
            raise MemoryError
        reader.finish(shared, run)
    assert [(step, value) for _, value, _, step in spool.metrics] == [(0, "3.0"), (1, "nan"), (2, "1.0")]
    assert not list((tmp_path / "shared [1]").rglob("*.json"))
