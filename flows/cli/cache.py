"""`quantmill cache`: what the stores hold, and pruning them."""

import functools
import math
import re
import time
from collections.abc import Callable, Mapping

from quantmill.errors import InputError
from quantmill.flows.cli.parser import Parser
from quantmill.flows.cli.terminal import show_table
from quantmill.tasks.cache.eviction import Stored, list_entries, prune, remove_local, remove_shared
from quantmill.tasks.cache.shared_store import SharedStore, reaching, shared_url
from quantmill.tasks.environment import home

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_BYTES = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12}


def cache_command(words: list[str]) -> int:
    parser = Parser()
    parser.add_argument("--older-than")
    parser.add_argument("--max-size")
    options = parser.only_options(words)
    show_cache(options.older_than, options.max_size)
    return 0


def show_cache(older_than: str | None, max_size: str | None) -> None:
    seconds = _amount("--older-than", older_than, _SECONDS, "12h, 30d or 2w")
    size = _amount("--max-size", max_size, _BYTES, "500MB or 20GB")
    root = home() / "store"
    stores: dict[str, Callable[[Stored], bool]] = {root.as_posix(): functools.partial(remove_local, root)}
    if url := shared_url():
        stores[url] = functools.partial(remove_shared, SharedStore(url))
    for place, remove in stores.items():
        with reaching(place):
            entries = list_entries(place)
            left = prune(entries, remove, seconds, size)
        print(f"{place}: {len(left)} entries, {_megabytes(left)}")
        if older_than or max_size:
            removed = list(set(entries) - set(left))
            over = sum(entry.size for entry in left) > size or any(time.time() - e.used_at > seconds for e in left)
            print(f"Removed {len(removed)} entries, {_megabytes(removed)}.{' Others are in use.' * over}")
        stages: dict[str, list[Stored]] = {}
        for entry in left:
            stages.setdefault(entry.name.partition("/")[0], []).append(entry)
        rows = [
            [stage, str(len(found)), _megabytes(found), _when(found[0]), _when(found[-1])]
            for stage, found in sorted(stages.items())
        ]
        if rows:
            show_table(["stage", "entries", "size", "least recent use", "latest use"], rows)


def _amount(flag: str, given: str | None, units: Mapping[str, int], examples: str) -> float:
    if given is None:
        return math.inf
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?([a-z]*)", given.strip().lower())
    if not found or (found[2] not in units and (found[2] or float(found[1]))):
        raise InputError(f"{flag} cannot be '{given}'. Give a number and its unit, as in {examples}.")
    return float(found[1]) * units.get(found[2], 0)


def _megabytes(entries: list[Stored]) -> str:
    return f"{sum(entry.size for entry in entries) / 1e6:,.1f} MB"


def _when(entry: Stored) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.used_at))
