"""Take large models through the `quantmill` command, and watch its memory."""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

from benchmarks.generated import write_model
from benchmarks.models import MODELS
from benchmarks.processes import Record
from benchmarks.result_files import conditions, save
from benchmarks.workspace import Workspace, emptied, parser_for, required

_WIDTH = 2048
_BYTES_A_BLOCK = 2 * _WIDTH * _WIDTH * 4


def measured(workspace: Workspace, settings: dict[str, Any]) -> Record:
    output = workspace.options.work / "large_model" / "quantmill"
    run = required(workspace.command(settings | {"refine": workspace.options.refine}, output), "quantmill")
    metrics = json.loads((output / "metrics.json").read_text(encoding="utf-8"))
    size, peak = metrics["float_size_mb"] / 1000, run["peak_mb"] / 1000
    return {"size_gb": size, "sqnr_db": metrics["sqnr_db"], "peak_gb": peak, "beyond_gb": peak - size}


def generated(workspace: Workspace, gigabytes: float, folder: Path) -> Record:
    try:
        blocks = max(1, round(gigabytes * 1e9 / _BYTES_A_BLOCK))
        return {"name": "Generated MLP"} | measured(workspace, write_model(emptied(folder), blocks, _WIDTH))
    finally:
        shutil.rmtree(folder)


def main() -> None:
    parser = parser_for(__doc__, needs_zoo="--models" in sys.argv)
    parser.add_argument("--gigabytes", nargs="*", type=float, default=[2.5], help="the sizes of generated models")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=[], help="those of the zoo too; needs --data")
    parser.add_argument("--refine", default="auto", help="quantmill's choice; none is quicker")
    parser.set_defaults(timeout=1800)
    workspace = Workspace(options := parser.parse_args())
    folder = emptied(options.work / "large_model")
    rows = [generated(workspace, gigabytes, folder / "float") for gigabytes in options.gigabytes]
    rows += [{"name": MODELS[name].title} | measured(workspace, workspace.settings(name)) for name in options.models]
    save(options.results / "large_model.json", rows, conditions(settings=f"`refine={options.refine}`"))


if __name__ == "__main__":
    main()
