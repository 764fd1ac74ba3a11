"""Jobs in processes of their own, within limits of time and memory, with their results kept on disk. Linux only."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

Record = dict[str, Any]  # What a job returned, and "peak_mb". It has "failed", with the reason, if it did.

ROOT = Path(__file__).resolve().parent.parent
_NO_TELEMETRY = {
    "DO_NOT_TRACK": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "NNCF_CI": "1",
    "ORT_DISABLE_TELEMETRY": "1",
}
_SHARE_OF_MEMORY = 0.7


def environment(**extra: str) -> dict[str, str]:
    return dict(os.environ) | _NO_TELEMETRY | extra


def has_vnni() -> bool:
    return "vnni" in Path("/proc/cpuinfo").read_text()


def peak_megabytes(process: int | str) -> float:
    """Read VmHWM, since ru_maxrss starts at the parent's peak. A process that has ended gives 0."""
    with suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process}/status").read_text()):
            return int(found[1]) * 1024 / 1e6
    return 0.0


def supervise(command: Sequence[str | Path], log: Path, timeout: float, **variables: str) -> Record:
    """Run `command` to its end or to a limit. The peak adds up those of the process and all that it started."""
    most = _SHARE_OF_MEMORY * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 1e6
    log.parent.mkdir(parents=True, exist_ok=True)
    start, peak = time.perf_counter(), 0.0
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Or the job would outlive us, and spoil later timings.
    with log.open("w") as output:
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment(**variables), stdout=output, stderr=output, start_new_session=True
        )
    try:
        while process.poll() is None:
            peak = max(peak, sum(map(peak_megabytes, _family(process.pid))))
            if time.perf_counter() - start > timeout:
                return {"failed": f"stopped after {timeout:.0f} seconds", "peak_mb": peak}
            if peak > most:
                return {"failed": f"stopped at {most / 1000:.0f} GB of memory", "peak_mb": peak}
            time.sleep(0.1)
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    record: Record = {"wall_seconds": time.perf_counter() - start, "peak_mb": peak}
    if process.returncode:
        last = (log.read_text(errors="replace").strip().splitlines() or [""])[-1]
        record["failed"] = f"exit status {process.returncode}: {last}"
    return record


def _family(process: int) -> list[int]:
    children: list[str] = []
    with suppress(OSError):
        for listing in Path(f"/proc/{process}/task").glob("*/children"):
            children += listing.read_text().split()
    return [process, *(member for child in children for member in _family(int(child)))]


def kept(path: Path) -> Record | None:
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else None


def keep(path: Path, record: Record) -> Record:
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(record, indent=1), encoding="utf-8")
    partial.replace(path)
    return record


def run_job(job: str, path: Path, timeout: float, python: str | Path = sys.executable, **arguments: Any) -> Record:
    """Return the record at `path`. If there is none, first call `job` of benchmarks.jobs, with its log beside it."""
    if (record := kept(path)) is not None:
        return record
    result = path.with_suffix(".result")
    result.unlink(missing_ok=True)
    command = [python, "-m", "benchmarks.jobs", job, json.dumps(arguments, default=str), result]
    record = supervise(command, path.with_suffix(".log"), timeout)
    if "failed" not in record:
        record |= kept(result) or {"failed": "ended with no result"}
    result.unlink(missing_ok=True)
    outcome = f"FAILED, {record['failed'][:200]}" if "failed" in record else f"{record['wall_seconds']:.0f} s"
    print(f"{'/'.join(path.with_suffix('').parts[-3:])}: {outcome}", flush=True)
    return keep(path, record)
