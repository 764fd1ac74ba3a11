"""What Prefect, MLflow and the store add to `quantmill.quantize`, and how soon help and a config error come."""

import os
import shutil

import numpy as np

from benchmarks.result_files import conditions, save
from benchmarks.servers import Host, parser_for, serving

_CHOICES = {"calibration": "minmax", "refine": "none"}
_RUNS = [
    "`quantmill.quantize` in a new process",
    "The command, with the embedded server",
    "The same again, with every stage cached",
    "The command, with both servers running",
    "The same again, with every stage cached",
    "Importing torch, ONNX, Prefect and MLflow",
    "`--help`",
    "A config error",
]
_IMPORTS = "import gc; gc.disable(); import mlflow, onnx_ir, onnxruntime, os, prefect.flows, torch; os._exit(0)"


def timed(host: Host, *argv: object, module: str = "quantmill", code: int = 0) -> tuple[float, float]:
    """Return the wall time, and the processor time with that of the command's children. A running server is none."""
    before = os.times()
    seconds = host.seconds(*argv, module=module, code=code)
    after = os.times()
    return seconds, after.children_user + after.children_system - before.children_user - before.children_system


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    embedded = Host(options.work / "overhead")
    paths = embedded.example()
    model, data, held_out = (word.partition("=")[2] for word in paths)
    argv = [*paths, *(f"{key}={value}" for key, value in _CHOICES.items())]
    program = f"import quantmill; quantmill.quantize({model!r}, {data!r}, eval={held_out!r}, **{_CHOICES})"

    def cold(host: Host) -> tuple[float, float]:
        shutil.rmtree(host.home / "store", ignore_errors=True)
        return timed(host, *argv)

    if not (embedded.home / "mlflow.db").exists():
        cold(embedded)
    with serving(Host(embedded.home / "servers"), ["prefect", "mlflow"]) as variables:
        served = Host(embedded.home, variables)
        rounds = [
            [
                timed(embedded, "-c", program, module=""),
                cold(embedded),
                timed(embedded, *argv),
                cold(served),
                timed(served, *argv),
                timed(embedded, "-c", _IMPORTS, module=""),
                timed(embedded, "--help"),
                timed(embedded, "precison=w8a8", code=2),
            ]
            for _ in range(options.rounds)
        ]
    medians = np.median(rounds, axis=0).tolist()
    rows = [{"run": run, "seconds": wall, "cpu_seconds": cpu} for run, (wall, cpu) in zip(_RUNS, medians, strict=True)]
    save(options.results / "overhead.json", rows, conditions(settings=f"Medians of {options.rounds} rounds"))


if __name__ == "__main__":
    main()
