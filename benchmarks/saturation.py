"""What the default target's pair limit costs: its files beside the full-range ones of `onnxruntime-vnni`.

Run it on x86 without VNNI. It shares the default target's files with `benchmarks.compare`.
"""

import sys

from benchmarks.models import MODELS
from benchmarks.processes import Record, has_vnni
from benchmarks.result_files import conditions, save
from benchmarks.workspace import Workspace, parser_for, required

_MAIN = [name for name, model in MODELS.items() if model.is_main]
_TARGETS = {"quantmill": {}, "full-range": {"target": "onnxruntime-vnni"}}
_SECONDS = 10.0


def measure(workspace: Workspace, name: str) -> Record:
    folder = workspace.options.work / "compare" / name
    samples = workspace.samples(name, folder)
    files = {"float": samples["settings"]["model.path"]} | {tool: folder / tool / "model.onnx" for tool in _TARGETS}
    for tool, choices in _TARGETS.items():
        required(workspace.quantize(name, "quantmill", samples, folder / tool, verify="none", **choices), "Quantizing")
    source, default, exact = (required(workspace.score(name, folder, *item), "Scoring") for item in files.items())
    saturated = required(workspace.score(name, folder, "saturated", files["full-range"]), "Scoring")
    (path := folder / "saturation-latency.json").unlink(missing_ok=True)
    timing = workspace.job("running.latency", path, files=files, sample=folder / "one.npz", seconds=_SECONDS)
    ms = required(timing, "Timing")["ms"]
    return {
        "model": name,
        "float_score": source["score"],
        "score": default["score"],
        "sqnr_db": default["sqnr_db"],
        "full_range_db": exact["sqnr_db"],
        "saturated_db": saturated["sqnr_db"],
        "smaller": source["bytes"] / default["bytes"],
        "speed": ms["float"] / ms["quantmill"],
        "speed_over_full_range": ms["full-range"] / ms["quantmill"],
    }


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--only", nargs="+", choices=_MAIN, default=_MAIN, metavar="MODEL")
    options = parser.parse_args()
    if has_vnni():
        sys.exit("This processor has VNNI, so no kernel saturates. Run this on one without.")
    workspace = Workspace(options)
    for name in options.only:
        save(options.results / "saturation.json", [measure(workspace, name)], conditions(), key=("model",))


if __name__ == "__main__":
    main()
