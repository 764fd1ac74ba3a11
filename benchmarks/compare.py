"""Run quantmill and its peers on the same models and samples, score all files alike, and write the tables and plot.

A finished step is kept in the work folder and is not run again.
"""

import shutil
import sys
from pathlib import Path

from benchmarks.comparison import publish
from benchmarks.models import MODELS, POOR_SQNR_DB, TOOLS
from benchmarks.processes import Record, kept
from benchmarks.workspace import StepError, Workspace, parser_for

STEPS = ("quantize", "score", "latency")
_SECONDS_A_FILE = {True: 2.5, False: 1.0}  # Of latency rounds, by whether the model has goals.


def measure(workspace: Workspace, name: str, folder: Path) -> None:
    options, model = workspace.options, MODELS[name]
    samples = workspace.samples(name, folder)
    source = Path(samples["settings"]["model.path"])
    if "score" in options.steps and "failed" in (reference := workspace.score(name, folder, "float", source)):
        shutil.rmtree(folder / "float")
        raise StepError(f"The float {name} could not be scored: {reference['failed']}")
    for tool in options.tools:
        if "quantize" in options.steps:
            workspace.quantize(name, tool, samples, folder / tool, verify="none" if model.timed else "auto")
        if "score" in options.steps and _succeeded(kept(folder / tool / "quantize.json")):
            scored = workspace.score(name, folder, tool, folder / tool / "model.onnx")
            if tool == "quantmill" and model.timed and scored.get("sqnr_db", POOR_SQNR_DB) < POOR_SQNR_DB:
                workspace.quantize(name, tool, samples, folder / tool / "verified")  # For its warning.
    if "latency" in options.steps:
        _time_files(workspace, name, folder, source)


def _succeeded(record: Record | None) -> bool:
    return record is not None and "failed" not in record


def _time_files(workspace: Workspace, name: str, folder: Path, source: Path) -> None:
    files = {tool: folder / tool / "model.onnx" for tool in TOOLS if _succeeded(kept(folder / tool / "score.json"))}
    files["float"] = source
    path, seconds = folder / "latency.json", len(files) * _SECONDS_A_FILE[MODELS[name].timed]
    if (kept(path) or {}).get("ms", {}).keys() != files.keys():
        path.unlink(missing_ok=True)
    workspace.job("running.latency", path, files=files, sample=folder / "one.npz", seconds=seconds)


def forget(folder: Path, parts: list[str]) -> None:
    for part in parts:
        (folder / "latency.json").unlink(missing_ok=True)
        shutil.rmtree(folder if part == "all" else folder / part, ignore_errors=True)


def main() -> int:
    parser = parser_for(__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=MODELS, default=list(MODELS), metavar="MODEL", help=f"of {', '.join(MODELS)}")
    add("--tools", nargs="+", choices=TOOLS, default=list(TOOLS))
    add("--redo", nargs="+", choices=[*TOOLS, "latency", "all"], default=[], help="what to forget of those models")
    add("--steps", nargs="*", choices=STEPS, default=STEPS, help="with none, only the samples and tables are made")
    options = parser.parse_args()
    workspace, results, unprepared = Workspace(options), options.work / "compare", []
    for name in options.only:  # All at once, so that a run which is cut short leaves no mix of old and new.
        forget(results / name, options.redo)
    for name in options.only:
        try:
            measure(workspace, name, results / name)
        except StepError as error:
            unprepared.append(str(error))
    publish(workspace, results)
    print(*unprepared, sep="\n", file=sys.stderr)
    return 1 if unprepared else 0


if __name__ == "__main__":
    sys.exit(main())
