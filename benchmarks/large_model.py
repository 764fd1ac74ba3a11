"""Take a large generated model through the `quantmill` command with default settings, and watch its memory."""

import json
import shutil

from benchmarks.generated import write_model
from benchmarks.result_files import conditions, save
from benchmarks.workspace import Workspace, emptied, parser_for, required

_WIDTH = 2048
_BYTES_A_BLOCK = 2 * _WIDTH * _WIDTH * 4


def main() -> None:
    parser = parser_for(__doc__, needs_zoo=False)
    parser.add_argument("--gigabytes", type=float, default=2.5, help="the size of the model")
    parser.set_defaults(timeout=1800)
    workspace = Workspace(options := parser.parse_args())
    folder = emptied(options.work / "large_model")
    source = emptied(folder / "float")
    try:
        settings = write_model(source, max(1, round(options.gigabytes * 1e9 / _BYTES_A_BLOCK)), _WIDTH)
        size = sum(file.stat().st_size for file in source.glob("model.*")) / 1e9
        run = required(workspace.command(settings, folder / "quantmill"), "quantmill")
    finally:
        shutil.rmtree(source)
    sqnr = json.loads((folder / "quantmill" / "metrics.json").read_text(encoding="utf-8"))["sqnr_db"]
    row = {"size_gb": size, "sqnr_db": sqnr, "peak_gb": run["peak_mb"] / 1000}
    save(options.results / "large_model.json", [row], conditions())


if __name__ == "__main__":
    main()
