"""What Prefect, MLflow and the store add to `quantmill.quantize`, and how soon help and a config error come."""

import shutil
import statistics

from benchmarks.result_files import conditions, save
from benchmarks.servers import Host, parser_for, serving

_CHOICES = {"calibration": "minmax", "refine": "none"}
_RUNS = [
    "`quantmill.quantize` in a new process",
    "The command, with the embedded server",
    "The command, with both servers running",
    "The same again, with every stage cached",
    "`--help`",
    "A config error",
]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    embedded = Host(options.work / "overhead")
    paths = embedded.example()
    model, data, held_out = (word.partition("=")[2] for word in paths)
    argv = [*paths, *(f"{key}={value}" for key, value in _CHOICES.items())]
    program = f"import quantmill; quantmill.quantize({model!r}, {data!r}, eval={held_out!r}, **{_CHOICES})"

    def cold(host: Host) -> float:
        shutil.rmtree(host.home / "store", ignore_errors=True)
        return host.seconds(*argv)

    if not (embedded.home / "mlflow.db").exists():
        cold(embedded)
    with serving(Host(embedded.home / "servers"), ["prefect", "mlflow"]) as variables:
        served = Host(embedded.home, variables)
        rounds = [
            [
                embedded.seconds("-c", program, module=""),
                cold(embedded),
                cold(served),
                served.seconds(*argv),
                embedded.seconds("--help"),
                embedded.seconds("precison=w8a8", code=2),
            ]
            for _ in range(options.rounds)
        ]
    rows = [{"run": run, "seconds": statistics.median(times)} for run, *times in zip(_RUNS, *rounds, strict=True)]
    save(options.results / "overhead.json", rows, conditions(settings=f"Medians of {options.rounds} rounds"))


if __name__ == "__main__":
    main()
