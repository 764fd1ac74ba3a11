"""Time the quantizer itself, with no verification, beside a peer and one float pass."""

import statistics
from collections import defaultdict
from typing import NamedTuple

from benchmarks.processes import Record
from benchmarks.result_files import conditions, save
from benchmarks.workspace import Workspace, emptied, parser_for, required


class Race(NamedTuple):
    model: str
    calibration: str
    refine: str
    peer: str


_RACES = {
    "resnet50": Race("resnet50", "minmax", "none", "ort-static"),
    "distilbert-sst2": Race("distilbert-sst2", "minmax", "none", "ort-static"),
    "resnet18": Race("resnet18", "percentile", "none", "ort-percentile"),
}


def timed(workspace: Workspace, race: Race) -> dict[str, list[Record]]:
    (name, calibration, refine, peer), work = race, workspace.options.work
    samples = workspace.samples(name, work / "compare" / name)
    one_pass = dict(
        model=samples["settings"]["model.path"], samples=samples["samples"], batch_size=samples["batch_size"]
    )
    runs = defaultdict(list)
    for _ in range(workspace.options.repeats):
        folder = emptied(work / "speed" / name)
        runs["floor"].append(workspace.job("running.floor", folder / "floor.json", **one_pass))
        choices = dict(calibration=calibration, refine=refine, verify="none")
        runs["ours"].append(workspace.quantize(name, "quantmill", samples, folder / "quantmill", **choices))
        runs["peer"].append(workspace.quantize(name, peer, samples, folder / peer))
    return {side: [required(run, f"{name}, {side},") for run in records] for side, records in runs.items()}


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--only", nargs="+", choices=_RACES, default=list(_RACES))
    parser.add_argument("--repeats", type=int, choices=range(1, 10), default=1, help="report the median of so many")
    workspace = Workspace(options := parser.parse_args())
    for race in map(_RACES.__getitem__, options.only):
        runs = timed(workspace, race)
        row = {"model": race.model, "calibration": race.calibration, "refine": race.refine, "runs": options.repeats}
        row |= {"tool": race.peer.replace("percentile", "static")}
        row |= {side: statistics.median(run["seconds"] for run in records) for side, records in runs.items()}
        measured = conditions(runs["peer"][0]["versions"])
        save(options.results / "speed.json", [row], measured, key=("model", "calibration"))


if __name__ == "__main__":
    main()
