"""Run quantmill and its peers on the same models and samples, score all files alike, and write the results.

A finished step is kept in the work folder and is not run again.
"""

import math
import shutil
import sys
from pathlib import Path

from benchmarks.models import MODELS, TOOLS
from benchmarks.processes import Record, kept
from benchmarks.result_files import conditions, reason, save
from benchmarks.workspace import StepError, Workspace, parser_for

STEPS = ("quantize", "score", "latency")
_SECONDS_A_FILE = {True: 2.5, False: 1.0}  # Of latency rounds, by whether the model is a main one.


def measure(workspace: Workspace, name: str, folder: Path) -> None:
    options = workspace.options
    samples = workspace.samples(name, folder)
    source = Path(samples["settings"]["model.path"])
    if "score" in options.steps and "failed" in (reference := workspace.score(name, folder, "float", source)):
        shutil.rmtree(folder / "float")
        raise StepError(f"The float {name} could not be scored: {reference['failed']}")
    for tool in options.tools:
        if "quantize" in options.steps:
            workspace.quantize(name, tool, samples, folder / tool, verify="none")
        if "score" in options.steps and _succeeded(kept(folder / tool / "quantize.json")):
            workspace.score(name, folder, tool, folder / tool / "model.onnx")
    if "latency" in options.steps:
        _time_files(workspace, name, folder, source)


def _succeeded(record: Record | None) -> bool:
    return record is not None and "failed" not in record


def _time_files(workspace: Workspace, name: str, folder: Path, source: Path) -> None:
    files = {tool: folder / tool / "model.onnx" for tool in TOOLS if _succeeded(kept(folder / tool / "score.json"))}
    files["float"] = source
    path, seconds = folder / "latency.json", len(files) * _SECONDS_A_FILE[MODELS[name].is_main]
    if (kept(path) or {}).get("ms", {}).keys() != files.keys():
        path.unlink(missing_ok=True)
    workspace.job("running.latency", path, files=files, sample=folder / "one.npz", seconds=seconds)


def publish(name: str, folder: Path, file: Path) -> None:
    """A model's rows share their samples and timing, so all are replaced at once, when every tool has a result."""
    made = {tool: kept(folder / tool / "quantize.json") or {} for tool in TOOLS}
    figures = {tool: _figures(folder, tool, made[tool], MODELS[name].is_main) for tool in TOOLS}
    if not all(figures.values()):
        return
    samples, source = kept(folder / "samples.json") or {}, kept(folder / "float" / "score.json") or {}
    shared = {part: samples[part] for part in ("calibration", "evaluation")} | {"float_score": source.get("score")}
    versions = {package: number for run in made.values() for package, number in run.get("versions", {}).items()}
    rows = [{"model": name, "tool": tool, **shared, **figures[tool]} for tool in TOOLS]
    save(file, rows, conditions(versions), key=("model", "tool"))


def _figures(folder: Path, tool: str, made: Record, with_cost: bool) -> Record:
    """Return nothing for a tool that has neither failed nor been scored and timed."""
    scored, times = kept(folder / tool / "score.json") or {}, (kept(folder / "latency.json") or {}).get("ms", {})
    if "failed" in made:
        return {"failed": f"to quantize: `{reason(made['failed'])}`"}
    if "failed" in scored:
        return {"failed": f"to give a usable file: `{reason(scored['failed'])}`"}
    if scored.get("sqnr_db") == math.inf:
        return {"failed": "to quantize anything: its file gives exactly the float outputs"}
    if not scored or tool not in times:
        return {}
    source = kept(folder / "float" / "score.json") or {}
    return {
        "score": scored.get("score"),
        "sqnr_db": scored["sqnr_db"],
        "smaller": source["bytes"] / scored["bytes"],
        "speed": times["float"] / times[tool],
        "interface": None if _keeps_interface(source["interface"], scored["interface"]) else "changed",
    } | ({"seconds": made["seconds"], "peak_mb": made["peak_mb"]} if with_cost else {})


def _keeps_interface(source: list[list[list]], result: list[list[list]]) -> bool:
    """The inputs must be the same. Of an output, shape inference may come to know more than the source states."""
    (inputs, outputs), (new_inputs, new_outputs) = source, result
    if inputs != new_inputs or [port[:2] for port in outputs] != [port[:2] for port in new_outputs]:
        return False
    return all(
        len(old) == len(new) and all(size in (None, other) for size, other in zip(old, new, strict=True))
        for (_, _, old), (_, _, new) in zip(outputs, new_outputs, strict=True)
        if old
    )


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
    add("--steps", nargs="*", choices=STEPS, default=STEPS, help="with none, only the samples and results are written")
    options = parser.parse_args()
    workspace, results, unprepared = Workspace(options), options.work / "compare", []
    for name in options.only:  # All at once, so that a run which is cut short leaves no mix of old and new.
        forget(results / name, options.redo)
    for name in options.only:
        try:
            measure(workspace, name, results / name)
            publish(name, results / name, options.results / "compare.json")
        except StepError as error:
            unprepared.append(str(error))
    print(*unprepared, sep="\n", file=sys.stderr)
    return 1 if unprepared else 0


if __name__ == "__main__":
    sys.exit(main())
