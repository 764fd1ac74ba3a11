"""`quantmill compare`: MLflow runs side by side, with only the settings that differ."""

import csv
import functools
import json
import math
import re
import sys
from collections.abc import Sequence
from typing import Any

from quantmill.errors import InputError
from quantmill.flows.cli.parser import Parser
from quantmill.flows.cli.terminal import HEADLINES, cell, show_table

FORMATS = ("table", "csv", "json")
SWEEP_TAG = "quantmill.sweep"
_LATEST = 10
_SHORTEST_PREFIX = 6
_WIDEST_CELL = 48


def compare_command(words: list[str]) -> int:
    parser = Parser()
    parser.add_argument("--format", choices=FORMATS, default="table")
    options, names = parser.split(words)
    compare(names, options.format)
    return 0


def compare(names: Sequence[str], form: str) -> None:
    runs = _find(names)
    keys = sorted({key for run in runs for key in run.data.params})
    # A run that was killed lacks some parameters, which is no difference.
    differing = [key for key in keys if len({run.data.params[key] for run in runs if key in run.data.params}) > 1]
    rows = [
        {
            "run_id": run.info.run_id,
            "name": run.info.run_name,
            "status": "MISSED_GATE" if run.data.tags.get("gates") == "missed" else run.info.status,
            "settings": {key: run.data.params.get(key) for key in differing},
            "metrics": {
                name: value
                for name, value in sorted(run.data.metrics.items())
                if math.isfinite(value) and not name.startswith("system/")
            },
            "source": {
                "uri": run.data.tags.get("source.uri") or run.data.params.get("model.path"),
                "hash": run.data.tags.get("hash.model"),
            },
        }
        for run in runs
    ]
    {"table": _table, "csv": _csv, "json": _json}[form](rows)
    if _sources_differ(rows):
        print("warning: These runs did not all quantize the same float model.", file=sys.stderr)
    if len({(run.data.tags.get("hash.eval") or run.data.tags.get("hash.data")) for run in runs} - {None}) > 1:
        print("warning: These runs were not all verified on the same samples.", file=sys.stderr)


def _sources_differ(rows: list[dict[str, Any]]) -> bool:
    """By content: one path or alias may have held several models, and one model may lie in several places."""
    return len({row["source"]["hash"] for row in rows} - {None}) > 1


def _find(names: Sequence[str]) -> list[Any]:
    """A sweep stands for its trials. With no name: the latest sweep if it is the latest thing run, or else runs."""
    from quantmill.tasks.tracking.mlflow_store import open_experiment

    client, experiment = open_experiment()

    def search(condition: str = "") -> list[Any]:
        ask = functools.partial(client.search_runs, [experiment], condition, order_by=["start_time ASC"])
        runs = list(page := ask())
        while page.token:
            runs += (page := ask(page_token=page.token))
        return runs

    def with_trials(run: Any) -> list[Any]:
        return search(f"tags.`mlflow.parentRunId` = '{run.info.run_id}'") if SWEEP_TAG in run.data.tags else [run]

    if not names:
        latest = client.search_runs([experiment], max_results=_LATEST, order_by=["start_time DESC"])
        parent = latest[0].data.tags.get("mlflow.parentRunId") if latest else None
        if parent and SWEEP_TAG in (sweep := client.get_run(parent)).data.tags:
            return with_trials(sweep)
        runs = [run for run in reversed(latest) if SWEEP_TAG not in run.data.tags]
    else:
        known = search()
        runs = [trial for name in names for trial in with_trials(_named(name, known))]
    if not runs:
        raise InputError("There are no runs to compare. Check MLFLOW_TRACKING_URI and MLFLOW_EXPERIMENT_NAME.")
    return list({run.info.run_id: run for run in runs}.values())


def _named(name: str, runs: Sequence[Any]) -> Any:
    found = [run for run in runs if len(name) >= _SHORTEST_PREFIX and run.info.run_id.startswith(name)]
    if not found and (named := [run for run in runs if run.info.run_name == name]):
        found = named[-1:]
        if len(named) > 1:
            print(f"warning: {len(named)} runs are called '{name}', and this takes the latest.", file=sys.stderr)
    if len(found) != 1:
        raise InputError(
            f"{'Several runs are' if found else 'No run is'} called '{name}' in this experiment. Give a run's name, "
            f"or {_SHORTEST_PREFIX} or more characters of its id; `quantmill compare` alone lists the latest."
        )
    return found[0]


def _table(rows: list[dict[str, Any]]) -> None:
    shown = [name for name in HEADLINES if any(name in row["metrics"] for row in rows)]
    sources = _sources_differ(rows)
    show_table(
        ["run", "status", *["source"] * sources, *rows[0]["settings"], *(HEADLINES[name][0] for name in shown)],
        [
            [
                row["run_id"][:8],
                row["status"],
                *[_source_cell(**row["source"])] * sources,
                *(_shortened(value or "") for value in row["settings"].values()),
                *(cell(row["metrics"], name, HEADLINES[name][1]) for name in shown),
            ]
            for row in rows
        ],
    )


def _source_cell(uri: str | None, hash: str | None) -> str:
    return f"{_shortened(uri or '')} ({hash[:8]})" if hash else ""


def _shortened(text: str) -> str:
    """A searched plan's overrides can fill pages. Most of what is kept is the end, where paths differ."""
    return text if len(text) <= _WIDEST_CELL else f"{text[:12]}...{text[15 - _WIDEST_CELL :]}"


def _csv(rows: list[dict[str, Any]]) -> None:
    metrics = sorted({name for row in rows for name in row["metrics"]})
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(_inert, ["run_id", "name", "status", *rows[0]["settings"], *metrics, "source", "source_hash"]))
    for row in rows:
        texts = [row["run_id"], row["name"], row["status"], *row["settings"].values()]
        figures = (row["metrics"].get(name) for name in metrics)
        writer.writerow([*map(_inert, texts), *figures, *map(_inert, row["source"].values())])


def _inert(text: str | None) -> str | None:
    """A spreadsheet would run text that begins like a formula."""
    is_formula = text and text.lstrip(" ")[:1] in set("=+-@\t\r") and not re.fullmatch(r"-?[\d.]+(e[-+]?\d+)?", text)
    return f"'{text}" if is_formula else text


def _json(rows: list[dict[str, Any]]) -> None:
    print(json.dumps({"format_version": 1, "runs": rows}, indent=1))
