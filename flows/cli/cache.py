"""`quantmill cache`: what the stores and the rest of QUANTMILL_HOME hold, and pruning them."""

import functools
import math
import os
import re
import time
from collections.abc import Callable, Mapping

from quantmill.errors import InputError, require_choice
from quantmill.flows.cli.parser import Parser
from quantmill.flows.cli.terminal import show_table
from quantmill.flows.server.pruning import prune_flow_runs
from quantmill.tasks.cache.eviction import (
    Stored,
    folder_bytes,
    list_entries,
    prune,
    prune_unlogged,
    remove_local,
    remove_shared,
)
from quantmill.tasks.cache.shared_store import SharedStore, reaching, shared_url
from quantmill.tasks.environment import home

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_BYTES = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12}
# By the name that --prune takes: a pattern of its paths in the home, and what they hold.
_PARTS = {
    "store": ("store", "stage results and checkpoints"),
    "artifacts": ("artifacts", "MLflow's files and models"),
    "runs": ("mlflow.db*", "MLflow's runs and registry"),
    "prefect": ("prefect", "the embedded server's flow runs"),
    "unlogged": ("unlogged", "runs that wait for MLflow"),
}
_SCRATCH = {"": ("running", "scratch files of live or killed runs")}


def cache_command(words: list[str]) -> int:
    parser = Parser()
    parser.add_argument("--older-than")
    parser.add_argument("--max-size")
    parser.add_argument("--prune")
    options = parser.only_options(words)
    show_cache(options.older_than, options.max_size, options.prune)
    return 0


def show_cache(older_than: str | None, max_size: str | None, pruned: str | None = None) -> None:
    seconds = _amount("--older-than", older_than, _SECONDS, "12h, 30d or 2w")
    size = _amount("--max-size", max_size, _BYTES, "500MB or 20GB")
    parts = _parts(pruned, has_limit=min(seconds, size) < math.inf)
    _stores(*((seconds, size) if "store" in parts else (math.inf, math.inf)))
    if {"artifacts", "runs"} & parts:
        _prune_mlflow(seconds, size, "runs" in parts)
    if "prefect" in parts:
        print(f"Removed {prune_flow_runs(home() / 'prefect' / 'prefect.db', seconds, size)} flow runs.")
    if "unlogged" in parts:
        print(f"Gave up {prune_unlogged(home() / 'unlogged', seconds, size)} unlogged runs.")
    _show_home()


def _parts(given: str | None, has_limit: bool) -> set[str]:
    """Only the store is pruned unasked, since all else in the home cannot be computed again."""
    if given is None:
        return {"store"}
    for part in (parts := given.split(",")):
        require_choice("--prune", part, [*_PARTS, "all"])
    if not has_limit:
        raise InputError("--prune needs a limit. Add --older-than 30d or --max-size 20GB.")
    return set(_PARTS if "all" in parts else parts)


def _prune_mlflow(seconds: float, size: float, records: bool) -> None:
    if os.environ.get("MLFLOW_TRACKING_URI", "").startswith(("http:", "https:", "databricks")):
        print("The MLflow server's runs are left to it. Unset MLFLOW_TRACKING_URI to prune the local store.")
        return
    from quantmill.tasks.tracking.pruning import prune_runs

    count = prune_runs(seconds, size, records)
    removed = f"Removed {'' if records else 'the files of '}{count} MLflow runs."
    print(f"{removed} Registered models, with their runs, and live runs are kept.")


def _show_home() -> None:
    rows = []
    for part, (pattern, holds) in (_PARTS | _SCRATCH).items():
        seen: set[tuple[int, int]] = set()
        size = sum(folder_bytes(path, seen) for path in home().glob(pattern))
        rows.append([pattern.rstrip("*"), _megabytes(size), part, holds])
    print(f"In {home()}:")
    show_table(["path", "size", "--prune", "holds"], rows)


def _stores(seconds: float, size: float) -> None:
    root = home() / "store"
    stores: dict[str, Callable[[Stored], bool]] = {root.as_posix(): functools.partial(remove_local, root)}
    if url := shared_url():
        stores[url] = functools.partial(remove_shared, SharedStore(url))
    for place, remove in stores.items():
        with reaching(place):
            entries = list_entries(place)
            left = prune(entries, remove, seconds, size)
        print(f"{place}: {len(left)} entries, {_size(left)}")
        if min(seconds, size) < math.inf:
            removed = list(set(entries) - set(left))
            over = sum(entry.size for entry in left) > size or any(time.time() - e.used_at > seconds for e in left)
            print(f"Removed {len(removed)} entries, {_size(removed)}.{' Others are in use.' * over}")
        stages: dict[str, list[Stored]] = {}
        for entry in left:
            stages.setdefault(entry.name.partition("/")[0], []).append(entry)
        rows = [
            [
                stage,
                str(len(found)),
                _size(found),
                _megabytes(sum(e.checkpoints for e in found)),
                _when(found[0]),
                _when(found[-1]),
            ]
            for stage, found in sorted(stages.items())
        ]
        if rows:
            show_table(["stage", "entries", "size", "in checkpoints", "least recent use", "latest use"], rows)


def _amount(flag: str, given: str | None, units: Mapping[str, int], examples: str) -> float:
    if given is None:
        return math.inf
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?([a-z]*)", given.strip().lower())
    if not found or (found[2] not in units and (found[2] or float(found[1]))):
        raise InputError(f"{flag} cannot be '{given}'. Give a number and its unit, as in {examples}.")
    return float(found[1]) * units.get(found[2], 0)


def _size(entries: list[Stored]) -> str:
    return _megabytes(sum(entry.size for entry in entries))


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"


def _when(entry: Stored) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.used_at))
