"""The JSON files in benchmarks/results: rows of figures, each with the conditions that it was measured under."""

import json
import os
import platform
import re
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path

from benchmarks.processes import ROOT, Record, has_vnni
from quantmill.storage import read_versioned_json

RESULTS = ROOT / "benchmarks" / "results"
_FORMAT = 1


def conditions(versions: Mapping[str, str] | None = None, settings: str | None = None) -> Record:
    """Describe this machine. `versions` are those of the peers, and `settings` what differs from the defaults."""
    found = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    vnni = " with VNNI" if has_vnni() else " without VNNI" if platform.machine() == "x86_64" else ""
    packages = {name: version(name) for name in ("quantmill", "onnxruntime", "torch")}
    packages |= {f"{name} (peer)": number for name, number in (versions or {}).items() if packages.get(name) != number}
    return {
        "processor": (found[1] if found else platform.machine()) + vnni,
        "threads": len(os.sched_getaffinity(0)),
        "omp_num_threads": os.environ.get("OMP_NUM_THREADS"),
        "versions": {"Python": platform.python_version(), **packages},
        "settings": settings,
    }


def load(path: Path) -> list[Record]:
    """Return the rows, each with its `conditions`."""
    content = read_versioned_json(path, _FORMAT)
    return [row | {"conditions": content["conditions"][row["conditions"]]} for row in content["rows"]]


def save(path: Path, rows: Iterable[Record], measured: Record, key: Sequence[str] = ()) -> None:
    """Replace the rows that equal a new one in the fields of `key`, and keep the rest. With no key, replace all."""
    new = [{name: value for name, value in row.items() if value is not None} for row in rows]
    print(*map(json.dumps, new), sep="\n", flush=True)
    new = [row | {"conditions": measured} for row in new]
    if key and path.exists():
        new = list({tuple(row[name] for name in key): row for row in load(path) + new}.values())
    distinct = [json.loads(text) for text in dict.fromkeys(json.dumps(row["conditions"]) for row in new)]
    numbered = [row | {"conditions": distinct.index(row["conditions"])} for row in new]
    listed = [",\n".join(f"  {json.dumps(item)}" for item in items) for items in (distinct, numbered)]  # One a line.
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'{{"format_version": {_FORMAT},\n "conditions": [\n{listed[0]}],\n "rows": [\n{listed[1]}]}}\n')


def reason(failure: str, length: int = 140) -> str:
    """Shorten a tool's error message, and take this machine's folders out of it."""
    text = re.sub(r"(?<![\w.])(/[^\s/]+)+/(?=[\w-]+\.(?:onnx|py|cc|h|npz)\b)", "", failure).replace("`", "'")
    return text if len(text) <= length else text[:length] + "..."
