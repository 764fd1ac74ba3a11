"""`kill -9` of the command or of a worker at random moments, and four commands at once on a new home.

Results are kept in the work folder, so a stopped benchmark goes on where it was. Exits with 1 if a trial fails.
"""

import itertools
import random
import shutil
import sqlite3
import sys
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from subprocess import Popen

import psutil

from benchmarks.processes import Record, keep, kept
from benchmarks.result_files import conditions, save
from benchmarks.servers import Host, kill_with_children, parser_for, serving
from quantmill.storage import file_digest

_SETTINGS = ["calibration=minmax", "refine=none", "train=lsq", "train.steps=100", "verify=none"]
_ON_THE_POOL = ["observe", "calibrate", "train"]
_CHECKS = ["same_bytes", "none_repeated", "no_process_left", "no_run_left"]


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--commands", type=int, default=14, help="trials that kill the command")
    parser.add_argument("--workers", type=int, default=6, help="trials that kill a worker, with all that it started")
    options = parser.parse_args()
    work = options.work / "killing"
    host = Host(work / "command")
    argv = [*host.example(), *_SETTINGS]
    whole = kept(work / "undisturbed.json") or keep(work / "undisturbed.json", _undisturbed(host, argv))
    trials = {
        "The command is killed": [
            kept(work / f"command-{n}.json") or keep(work / f"command-{n}.json", _kill_command(host, argv, whole, n))
            for n in range(options.commands)
        ],
        "A worker is killed": _kill_workers(work, argv, whole, options.workers),
    }
    rows: list[Record] = [
        {"event": event, "trials": len(found), **{check: sum(trial[check] for trial in found) for check in _CHECKS}}
        for event, found in trials.items()
    ]
    rows.append({"event": "Commands start at once on a new home", "trials": 4, "same_bytes": whole["together"]})
    done = sorted({trial["stages_finished"] for found in trials.values() for trial in found})
    kills = f"Kills after {', '.join(map(str, done))} finished stages"
    save(options.results / "killing.json", rows, conditions(settings=kills))
    return int(any(row.get(check, row["trials"]) < row["trials"] for row in rows for check in _CHECKS))


def _undisturbed(host: Host, argv: list[str]) -> Record:
    """A phase is the time from one line of progress to the next, from the start to the first, or after the last."""
    codes = [process.wait() for process in [host.start(*argv, f"output_dir=out-{n}") for n in range(4)]]
    _empty(host.home / "store")
    process, times = host.start(*argv), {"start": time.perf_counter()}
    for stage in _progress(host, process):
        times[stage] = time.perf_counter()
    if process.wait():
        sys.exit(f"The undisturbed run failed: see the log in {host.home}")
    lengths = [end - start for start, end in itertools.pairwise([*times.values(), time.perf_counter()])]
    found = _bytes(host.home / "out")
    together = sum(not code and _bytes(host.home / f"out-{n}") == found for n, code in enumerate(codes))
    return {"phases": dict(zip(times, lengths, strict=True)), "bytes": found, "together": together}


def _progress(host: Host, process: Popen[bytes]) -> Iterator[str]:
    """Yield the name of each stage as the command reports it."""
    seen = 0
    while process.poll() is None:
        lines = [line.split() for line in (host.home / "quantmill.log").read_text().splitlines()]
        stages = [line[0] for line in lines if line[1:2] in (["checked"], ["computed"])]
        yield from stages[seen:]
        seen = len(stages)
        time.sleep(0.02)


def _kill_command(host: Host, argv: list[str], whole: Record, seed: int) -> Record:
    """The phases take turns, or most kills would fall among the imports. A kill that comes too late is drawn again."""
    phase, length = list(whole["phases"].items())[-1 - seed % len(whole["phases"])]
    draws = random.Random(seed)
    while True:
        _empty(host.home / "store", host.home / "out")
        process = host.start(*argv)
        if phase == "start" or phase in _progress(host, process):
            time.sleep(draws.uniform(0, length))
        process.kill()
        if process.wait():
            break
    finished = _finished(host.home / "store")
    succeeded = host.start(*argv).wait() == 0
    return _outcome(host, host.home / "store", finished, whole, succeeded)


def _kill_workers(work: Path, argv: list[str], whole: Record, count: int) -> list[Record]:
    """The command stays up, and must itself finish once a new worker is there."""
    files = [work / f"worker-{number}.json" for number in range(count)]
    if not all(file.exists() for file in files):
        with serving(Host(work / "servers"), ["prefect"]) as variables:
            variables |= {"QUANTMILL_STORE": str(work / "shared"), "QUANTMILL_LEASE_SECONDS": "8"}
            variables |= {"PREFECT_WORKER_QUERY_SECONDS": "1"}
            user, pool = Host(work / "command", variables), Host(work / "worker", variables)
            pool.seconds("work-pool", "create", "gpu", "--type", "process", "--overwrite", module="prefect")
            for seed, file in enumerate(files):
                if not file.exists():
                    keep(file, _kill_worker(user, pool, argv, whole, seed))
    return [kept(file) or {} for file in files]


def _kill_worker(user: Host, pool: Host, argv: list[str], whole: Record, seed: int) -> Record:
    shared, start = Path(user.variables["QUANTMILL_STORE"]), ("worker", "start", "--pool", "gpu")
    _empty(user.home / "store", user.home / "out", pool.home / "store", shared)
    stage, names = _ON_THE_POOL[-1 - seed % len(_ON_THE_POOL)], list(whole["phases"])
    worker = pool.start(*start, module="prefect")
    process = user.start(*argv, "placement.calibrate=gpu", "placement.train=gpu", "placement.wait_seconds=120")
    try:
        while not list(shared.glob(f"{stage}/*")) and process.poll() is None:  # Its lease comes first.
            time.sleep(0.01)
        time.sleep(random.Random(seed).uniform(0, whole["phases"][names[names.index(stage) - 1]]))
        kill_with_children(worker)
        finished = _finished(shared)
        worker = pool.start(*start, module="prefect")
        succeeded = process.wait() == 0
        return _outcome(user, shared, finished, whole, succeeded)
    finally:
        kill_with_children(worker)
        kill_with_children(process)


def _outcome(host: Host, store: Path, finished: dict[Path, int], whole: Record, succeeded: bool) -> Record:
    with closing(sqlite3.connect(host.home / "mlflow.db")) as database:
        [[running]] = database.execute("SELECT count(*) FROM runs WHERE status = 'RUNNING'")
    left = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            left += [process] if Path(process.cwd()).is_relative_to(host.home) else []
    same = succeeded and _bytes(host.home / "out") == whole["bytes"]
    outcomes = same, finished.items() <= _finished(store).items(), not left, not running
    stages = {file.parents[1].name for file in finished} - {"input"}
    return dict(zip(_CHECKS, outcomes, strict=True)) | {"stages_finished": len(stages)}


def _finished(store: Path) -> dict[Path, int]:
    """Return when each file of each whole entry was written."""
    entries = [manifest.parent for manifest in store.glob("*/*/entry.json") if not manifest.parent.suffix]
    files = [file for entry in entries for file in entry.iterdir() if file.name not in ("entry.json", ".used")]
    return {file: file.stat().st_mtime_ns for file in files}


def _bytes(folder: Path) -> list[str]:
    files = [folder / name for name in ("model.onnx", "encodings.json", "metrics.json")]
    return [file_digest(file) for file in files if file.exists()]


def _empty(*folders: Path) -> None:
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    sys.exit(main())
