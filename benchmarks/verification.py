"""The share of a default run that goes to verification, timing and the report."""

from benchmarks.models import MODELS
from benchmarks.result_files import conditions, save
from benchmarks.workspace import Workspace, emptied, parser_for, required

_VERIFYING = ("size", "verify", "latency", "publish")


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["resnet18", "minilm", "distilgpt2"])
    workspace = Workspace(options := parser.parse_args())
    for name in options.models:
        folder, settings = emptied(options.work / "verification" / name), workspace.settings(name)
        run = workspace.job("timed.quantize", folder / "quantize.json", settings=settings, output_dir=folder / "result")
        seconds = required(run, name)["cpu_seconds"]
        row = {"model": name, "seconds": seconds["run"], "verifying": sum(seconds[stage] for stage in _VERIFYING)}
        row["inference"] = seconds["verify inference"]
        save(options.results / "verification.json", [row], conditions(settings="Processor time"), key=("model",))


if __name__ == "__main__":
    main()
