"""search=auto: a gate above the default's result, a race with NNCF's accuracy control, and random plans of one size.

A finished step is kept in the work folder and is not run again. Exits with 1 if a figure misses its bar.
"""

import sys
from pathlib import Path

from benchmarks.models import MODELS
from benchmarks.page import reason, rewrite, table, verdict
from benchmarks.processes import ROOT, Record
from benchmarks.workspace import Workspace, parser_for, required

_CLASSIFIERS = ("resnet18", "distilbert-sst2")
_RAISED_DB, _MOST_DEFAULT_RUNS = 3, 5
_DROP, _SHARE_OF_TIME = 1.0, 0.5
_RANDOM_PLANS = 20
_LATENCY_SECONDS = 4

Rows = list[list[str]]


def _quantize(workspace: Workspace, settings: Record, folder: Path) -> Record:
    record = workspace.job("ours.quantize", folder / "quantize.json", settings=settings, output_dir=folder)
    return required(record, str(folder))


def gates(workspace: Workspace, folder: Path, name: str) -> Rows:
    settings = workspace.settings(name)
    default = _quantize(workspace, settings, folder / "default")
    gate = round(default["metrics"]["sqnr_db"] + _RAISED_DB, 1)
    found = _quantize(workspace, settings | {"search": "auto", "gate.min_sqnr_db": gate}, folder / "searched")
    before, after, runs = default["metrics"], found["metrics"], found["seconds"] / default["seconds"]
    return [
        [
            MODELS[name].title,
            f"{before['sqnr_db']:.1f} → {after['sqnr_db']:.1f} ({gate:g}: {verdict(after['sqnr_db'] >= gate)})",
            f"{before['speedup']:.2f} → {after['speedup']:.2f}"
            + f" (1: {verdict(after['speedup'] > 1)})" * (name in _CLASSIFIERS),
            f"{before['size_ratio']:.2f} → {after['size_ratio']:.2f}",
            f"{after['changed_layers']:.0f}",
            f"{runs:.1f} ({_MOST_DEFAULT_RUNS}: {verdict(runs <= _MOST_DEFAULT_RUNS)})",
        ]
    ]


def race(workspace: Workspace, folder: Path, name: str) -> Rows:
    samples = workspace.samples(name, folder)
    source, settings = samples["settings"]["model.path"], samples["settings"] | {"eval.path": None}
    ours = _quantize(workspace, settings | {"search": "auto", "gate.max_drop": _DROP}, folder / "quantmill")
    peer = workspace.job(
        "peers.with_accuracy_control",
        folder / "nncf" / "quantize.json",
        python=workspace.peer_python,
        model=samples["model_for_peers"],
        samples=samples["samples"],
        labelled=settings["data.path"],
        batch_size=samples["batch_size"],
        drop=_DROP,
        transformer=MODELS[name].transformer,
        output=folder / "nncf" / "model.onnx",
    )
    if "failed" in peer:
        return [[MODELS[name].title, "NNCF", reason(peer["failed"])]]
    files = {"float": source} | {tool: folder / tool / "model.onnx" for tool in ("quantmill", "nncf")}
    scores = {tool: required(workspace.score(name, folder, tool, file), "Scoring") for tool, file in files.items()}
    timing = dict(files=files, sample=folder / "one.npz", seconds=_LATENCY_SECONDS)
    ms = required(workspace.job("running.latency", folder / "latency.json", **timing), "Timing")["ms"]
    pace, share = ms["nncf"] / ms["quantmill"], ours["seconds"] / peer["seconds"]
    goals = f"{pace:.2f} times as fast, {verdict(pace >= 1)}; "
    goals += f"{share:.2f} of the time, {verdict(share <= _SHARE_OF_TIME)}"

    def row(tool: str, run: Record) -> list[str]:
        score = f"{scores['float']['score']:.1f} → {scores[tool]['score']:.1f}"
        return [score, f"{scores[tool]['sqnr_db']:.1f}", f"{ms['float'] / ms[tool]:.2f}", f"{run['seconds']:.0f}"]

    return [[MODELS[name].title, "quantmill", *row("quantmill", ours), goals], ["", "NNCF", *row("nncf", peer)]]


def chance(workspace: Workspace, folder: Path, name: str) -> Rows:
    arguments = dict(settings=workspace.settings(name), count=_RANDOM_PLANS)
    found = required(workspace.job("plans.against_random", folder / "plans.json", **arguments), "Drawing plans")
    (size, sqnr), others = found["searched"], sorted(sqnr for _, sqnr in found["random"])
    cells = [found["gate_mb"], size, sqnr, others[-1], others[len(others) // 2]]
    return [[MODELS[name].title, *(f"{cell:.2f}" for cell in cells), verdict(sqnr > others[-1])]]


_PARTS = {
    "gates": (
        gates,
        (*_CLASSIFIERS, "rapidocr-detector"),
        ["Model", "SQNR, dB (gate)", "Speed over float", "Times smaller", "Layers changed", "Time, in default runs"],
    ),
    "nncf": (race, _CLASSIFIERS, ["Model", "Tool", "Score", "SQNR, dB", "Speed over float", "Seconds", "Goals"]),
    "random": (
        chance,
        _CLASSIFIERS[:1],
        ["Model", "Gate, MB", "Searched, MB", "Searched, dB", "Best random, dB", "Median random, dB", "Goal"],
    ),
}


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=list(_PARTS))
    parser.add_argument("--only", nargs="+", choices=_PARTS["gates"][1])
    parser.set_defaults(docs=ROOT / "docs" / "search.md", timeout=1800)
    workspace, all_met = Workspace(options := parser.parse_args()), True
    for part in options.parts:
        measure, names, header = _PARTS[part]
        chosen = [name for name in names if name in (options.only or names)]
        rows = [row for name in chosen for row in measure(workspace, options.work / "search" / part / name, name)]
        rewrite(options.docs, f"search-{part}", [table(header, rows)])
        all_met &= not any(verdict(False) in cell for row in rows for cell in row)
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
