"""Take a large generated model through the `quantmill` command with default settings, and watch its memory.

Exits with 1 if the peak is over twice the model's size plus 1.5 GB.
"""

import json
import shutil
import sys

from benchmarks.generated import write_model
from benchmarks.page import rewrite, table, verdict
from benchmarks.workspace import Workspace, emptied, parser_for, required

_WIDTH = 2048
_BYTES_A_BLOCK = 2 * _WIDTH * _WIDTH * 4
_ALLOWANCE_GB = 1.5


def main() -> int:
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
    peak, bar = run["peak_mb"] / 1000, 2 * size + _ALLOWANCE_GB
    header = ["Model, GB", "SQNR dB", "Peak GB", "Bar", ""]
    row = [f"{size:.2f}", f"{sqnr:.1f}", f"{peak:.2f}", f"at most {bar:.2f}"]
    rewrite(options.docs, "large_model", [table(header, [[*row, verdict(peak <= bar)]])])
    return 0 if peak <= bar else 1


if __name__ == "__main__":
    sys.exit(main())
