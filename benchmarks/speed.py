"""Time the quantizer itself, with no refinement or verification, beside ONNX Runtime's and one float pass.

Exits with 1 if a figure misses its bar.
"""

import statistics
import sys
from collections import defaultdict

from benchmarks.models import MODELS
from benchmarks.page import rewrite, table, verdict
from benchmarks.processes import Record
from benchmarks.workspace import Workspace, emptied, parser_for, required

# quantmill's calibration, the peer, and the largest share of the peer's time that meets the goal.
_RACES = {
    "resnet50": ("minmax", "ort-static", 0.75),
    "distilbert-sst2": ("minmax", "ort-static", 0.75),
    "resnet18": ("percentile", "ort-percentile", 1 / 3),
}


def race(workspace: Workspace, name: str) -> dict[str, list[Record]]:
    (calibration, peer, _), work = _RACES[name], workspace.options.work
    samples = workspace.samples(name, work / "compare" / name)
    one_pass = dict(
        model=samples["settings"]["model.path"], samples=samples["samples"], batch_size=samples["batch_size"]
    )
    runs = defaultdict(list)
    for _ in range(workspace.options.repeats):
        folder = emptied(work / "speed" / name)
        runs["floor"].append(workspace.job("running.floor", folder / "floor.json", **one_pass))
        choices = dict(calibration=calibration, refine="none", verify="none")
        runs["ours"].append(workspace.quantize(name, "quantmill", samples, folder / "quantmill", **choices))
        runs["peer"].append(workspace.quantize(name, peer, samples, folder / peer))
    return {side: [required(run, f"{name}, {side},") for run in records] for side, records in runs.items()}


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--only", nargs="+", choices=_RACES, default=list(_RACES))
    parser.add_argument("--repeats", type=int, choices=range(1, 10), default=1, help="report the median of so many")
    workspace = Workspace(options := parser.parse_args())
    rows, versions, all_met = [], {}, True
    for name in options.only:
        (calibration, _, bar), runs = _RACES[name], race(workspace, name)
        seconds = {side: statistics.median(run["seconds"] for run in records) for side, records in runs.items()}
        share, versions = seconds["ours"] / seconds["peer"], runs["peer"][0]["versions"]
        cells = [f"{seconds[side]:.1f}" for side in ("floor", "ours", "peer")]
        rows.append(
            [MODELS[name].title, calibration, *cells, f"{share:.2f}", f"at most {bar:.2f}", verdict(share <= bar)]
        )
        all_met &= share <= bar
    header = ["Model", "Calibration", "Floor, s", "quantmill, s", "ONNX Runtime, s", "Ratio", "Bar", ""]
    runs_made = "Single runs." if options.repeats == 1 else f"Medians of {options.repeats} runs."
    rewrite(options.docs, "speed", [table(header, rows), runs_made], versions)
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
