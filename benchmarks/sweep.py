"""A sweep of 12 trials over observers and weight widths, beside separate runs that each start with an empty store.

Results are kept in the work folder, so a stopped benchmark goes on where it was.
"""

import itertools
import re
import shutil
import statistics
from pathlib import Path

from benchmarks.processes import Record, keep, kept
from benchmarks.result_files import conditions, save
from benchmarks.servers import Host, parser_for

_OBSERVERS, _WIDTHS = ["minmax", "percentile", "mse", "kl"], ["w8a8", "w6a8", "w4a8"]
_TRIALS = len(_OBSERVERS) * len(_WIDTHS)


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("model", type=Path, help="ResNet-18, as benchmarks.compare leaves it in zoo/resnet18")
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds imagenet/calib")
    parser.add_argument("--separate", type=int, default=_TRIALS, choices=range(1, _TRIALS + 1), help="runs made alone")
    options = parser.parse_args()
    host = Host(options.work / "sweep")
    argv = [f"model.path={options.model.absolute()}", f"data.path={options.data.absolute()}/imagenet/calib"]
    argv += ["target=academic", "refine=none", "verify=none"]
    if not (host.home / "mlflow.db").exists():  # Neither side is to pay for a new home.
        host.seconds("model.path=absent.onnx", "data.path=absent", code=2)

    def run(name: str, *more: str, cold: bool = True) -> Record:
        if (record := kept(host.home / f"{name}.json")) is not None:
            return record
        if cold:
            shutil.rmtree(host.home / "store", ignore_errors=True)
        seconds = host.seconds(*argv, *more)
        stages = re.findall(r"^(\w+) +computed in ([\d.]+) s", (host.home / "quantmill.log").read_text(), re.MULTILINE)
        passes = sum(stage == "observe" for stage, _ in stages)
        verifying = sum(float(spent) for stage, spent in stages if stage in ("verify", "latency"))
        return keep(host.home / f"{name}.json", {"seconds": seconds, "passes": passes, "verifying": verifying})

    swept = run("sweep", "-m", f"calibration={','.join(_OBSERVERS)}", f"precision={','.join(_WIDTHS)}")
    verifying = run("verified", "calibration=minmax", "verify=auto", cold=False)["verifying"]
    # 4 and 3 have no common factor, so this goes through all 12 pairs, and its first four hold every value.
    pairs = itertools.islice(zip(itertools.cycle(_OBSERVERS), itertools.cycle(_WIDTHS)), options.separate)
    alone = [run(f"{observer}-{width}", f"calibration={observer}", f"precision={width}") for observer, width in pairs]
    apart = {name: _TRIALS * statistics.mean(record[name] for record in alone) for name in swept}
    label = f"{_TRIALS} separate runs" + (f", estimated from {len(alone)} of them" if len(alone) < _TRIALS else "")
    rows = [
        {"run": name, "seconds": row["seconds"], "passes": row["passes"]}
        for name, row in (("The sweep", swept), (label, apart))
    ]
    rows.append({"run": "Verifying one trial", "seconds": verifying})
    save(options.results / "sweep.json", rows, conditions())


if __name__ == "__main__":
    main()
