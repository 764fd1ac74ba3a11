"""A sweep of 12 trials over observers and weight widths, beside separate runs that each start with an empty store.

Results are kept in the work folder, so a stopped benchmark goes on where it was.
"""

import csv
import itertools
import re
import shutil
import statistics
from pathlib import Path

from benchmarks.page import rewrite, table, verdict
from benchmarks.processes import Record, keep, kept
from benchmarks.servers import Host, parser_for

_OBSERVERS, _WIDTHS = ["minmax", "percentile", "mse", "kl"], ["w8a8", "w6a8", "w4a8"]
_TRIALS = len(_OBSERVERS) * len(_WIDTHS)
_PASS = "observe"


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("model", type=Path, help="ResNet-18, as benchmarks.compare leaves it in zoo/resnet18")
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds imagenet/")
    parser.add_argument("--photos", type=int, default=16, help="how many each trial is verified on; 0 for verify=none")
    parser.add_argument(
        "--separate", type=int, default=_TRIALS, choices=range(1, _TRIALS + 1), help="runs on their own"
    )
    options = parser.parse_args()
    host, photos = Host(options.work / "sweep"), options.data.absolute() / "imagenet"
    words = [f"model.path={options.model.absolute()}", f"data.path={photos / 'calib'}", "data.resize=none"]
    words += ["target=academic", "refine=none"]
    words += [f"eval.path={_first(options.photos, photos / 'val', host.home)}" if options.photos else "verify=none"]
    if not (host.home / "mlflow.db").exists():  # Neither side is to pay for a new home.
        host.seconds("model.path=absent.onnx", "data.path=absent", code=2)

    def cold(name: str, *more: str) -> Record:
        if (record := kept(file := host.home / f"{name}-{options.photos}.json")) is not None:
            return record
        shutil.rmtree(host.home / "store", ignore_errors=True)
        seconds = host.seconds(*words, *more)
        stages = re.findall(r"^(\w+) +computed in ([\d.]+) s", (host.home / "quantmill.log").read_text(), re.MULTILINE)
        checking = sum(float(spent) for stage, spent in stages if stage in ("verify", "latency"))
        return keep(file, {"seconds": seconds, "checking": checking, "passes": [s for s, _ in stages].count(_PASS)})

    swept = cold("sweep", "-m", f"calibration={','.join(_OBSERVERS)}", f"precision={','.join(_WIDTHS)}")
    # 4 and 3 have no common factor, so this goes through all 12 pairs, and its first four hold every value.
    pairs = itertools.islice(zip(itertools.cycle(_OBSERVERS), itertools.cycle(_WIDTHS)), options.separate)
    alone = [cold(f"{observer}-{width}", f"calibration={observer}", f"precision={width}") for observer, width in pairs]
    total = {name: _TRIALS * statistics.mean(record[name] for record in alone) for name in swept}
    label = f"{_TRIALS} separate runs" + (f", estimated from {len(alone)} of them" if len(alone) < _TRIALS else "")
    rows = [[name, *(f"{row[key]:.0f}" for key in swept)] for name, row in (("The sweep", swept), (label, total))]
    share = swept["seconds"] / total["seconds"]
    rest = (swept["seconds"] - swept["checking"]) / (total["seconds"] - total["checking"])
    outcome = f"the sweep takes {share:.2f} of the time. The bar is a third: {verdict(share <= 1 / 3)}."
    if options.photos:
        note = f"Verified on {options.photos} photos, {outcome} Without the time of verifying, it takes {rest:.2f}."
    else:
        note = f"With `verify=none`, {outcome}"
    rewrite(options.docs, "sweep", [table(["", "Seconds", "Of those, verifying", "Statistics passes"], rows), note])


def _first(count: int, photos: Path, home: Path) -> Path:
    """Return a folder of the first photos, with their labels."""
    (folder := home / f"val-{count}").mkdir(parents=True, exist_ok=True)
    lines = (photos / "labels.csv").read_text(encoding="utf-8").splitlines()[: count + 1]
    (folder / "labels.csv").write_text("\n".join(lines), encoding="utf-8")
    for name, *_ in csv.reader(lines[1:]):
        shutil.copyfile(photos / name, folder / name)
    return folder


if __name__ == "__main__":
    main()
