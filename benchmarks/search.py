"""search=auto: a gate above the default's result, a race with NNCF's accuracy control, and random plans of one size.

A finished step is kept in the work folder and is not run again.
"""

from pathlib import Path

from benchmarks.models import MODELS
from benchmarks.processes import Record
from benchmarks.result_files import conditions, save
from benchmarks.workspace import Workspace, parser_for, required

_CLASSIFIERS = ("resnet18", "distilbert-sst2")
_RAISED_DB, _DROP = 3, 1.0
_RANDOM_PLANS = 20
_LATENCY_SECONDS = 4

Measured = tuple[list[Record], dict[str, str]]  # The rows, and the peer's versions.


def _quantize(workspace: Workspace, settings: Record, folder: Path) -> Record:
    record = workspace.job("ours.quantize", folder / "quantize.json", settings=settings, output_dir=folder)
    return required(record, str(folder))


def gates(workspace: Workspace, folder: Path, name: str) -> Measured:
    settings = workspace.settings(name)
    default = _quantize(workspace, settings, folder / "default")
    gate = round(default["metrics"]["sqnr_db"] + _RAISED_DB, 1)
    found = _quantize(workspace, settings | {"search": "auto", "gate.min_sqnr_db": gate}, folder / "searched")
    before, after = default["metrics"], found["metrics"]
    row = {"model": name, "tool": "quantmill", "gate_db": gate, "changed_layers": after["changed_layers"]}
    row |= {metric: [before[metric], after[metric]] for metric in ("sqnr_db", "speedup", "size_ratio")}
    return [row | {"time_ratio": found["seconds"] / default["seconds"]}], {}


def race(workspace: Workspace, folder: Path, name: str) -> Measured:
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
    required(peer, "NNCF")
    files = {"float": source} | {tool: folder / tool / "model.onnx" for tool in ("quantmill", "nncf")}
    scores = {tool: required(workspace.score(name, folder, tool, file), "Scoring") for tool, file in files.items()}
    timing = dict(files=files, sample=folder / "one.npz", seconds=_LATENCY_SECONDS)
    ms = required(workspace.job("running.latency", folder / "latency.json", **timing), "Timing")["ms"]
    rows = [
        {"model": name, "tool": tool, "float_score": scores["float"]["score"], "score": scores[tool]["score"]}
        | {"sqnr_db": scores[tool]["sqnr_db"], "speed": ms["float"] / ms[tool], "seconds": run["seconds"]}
        for tool, run in {"quantmill": ours, "nncf": peer}.items()
    ]
    return rows, peer["versions"]


def chance(workspace: Workspace, folder: Path, name: str) -> Measured:
    arguments = dict(settings=workspace.settings(name), count=_RANDOM_PLANS)
    found = required(workspace.job("plans.against_random", folder / "plans.json", **arguments), "Drawing plans")
    (size, sqnr), others = found["searched"], sorted(sqnr for _, sqnr in found["random"])
    row = {"model": name, "tool": "quantmill", "gate_mb": found["gate_mb"], "size_mb": size, "sqnr_db": sqnr}
    return [row | {"best_db": others[-1], "median_db": others[len(others) // 2]}], {}


_PARTS = {
    "gates": (gates, (*_CLASSIFIERS, "rapidocr-detector")),
    "nncf": (race, _CLASSIFIERS),
    "random": (chance, _CLASSIFIERS[:1]),
}


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=list(_PARTS))
    parser.add_argument("--only", nargs="+", choices=_PARTS["gates"][1])
    parser.set_defaults(timeout=1800)
    workspace = Workspace(options := parser.parse_args())
    for part in options.parts:
        measure, names = _PARTS[part]
        for name in (name for name in names if name in (options.only or names)):
            rows, versions = measure(workspace, options.work / "search" / part / name, name)
            save(options.results / f"search_{part}.json", rows, conditions(versions), key=("model", "tool"))


if __name__ == "__main__":
    main()
