"""`target=ncnn` with default settings. Every figure is the run's own, so scores and times come from ncnn.

A finished step is kept in the work folder and is not run again.
"""

from importlib.metadata import version
from typing import Any

from benchmarks.low_bits import _YOLOX_PIXELS
from benchmarks.result_files import conditions, save
from benchmarks.workspace import Workspace, parser_for, required

_NAMES = ("resnet18", "mobilenetv3", "yolox-nano")
_FIGURES = ("float_score", "score", "sqnr_db", "integer_share", "speedup")


def _settings(workspace: Workspace, name: str) -> dict[str, Any]:
    if name != "yolox-nano":
        return workspace.settings(name)
    data = workspace.options.data
    paths = {"model.path": "models/yolox_nano.onnx", "data.path": "coco/calib", "eval.path": "coco/val"}
    return {key: data / path for key, path in paths.items()} | _YOLOX_PIXELS


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--only", nargs="+", choices=_NAMES, default=_NAMES)
    workspace = Workspace(options := parser.parse_args())
    for name in options.only:
        folder, settings = options.work / "ncnn" / name, _settings(workspace, name) | {"target": "ncnn"}
        made = workspace.job("ours.quantize", folder / "quantize.json", settings=settings, output_dir=folder)
        metrics = required(made, f"Quantizing {name}")["metrics"]
        smaller = metrics["float_size_mb"] * 1e6 / sum(file.stat().st_size for file in folder.glob("ncnn/*.[bp]*"))
        row = {"model": name, "smaller": smaller} | {key: metrics[key] for key in _FIGURES}
        save(options.results / "ncnn.json", [row], conditions({"ncnn": version("ncnn")}), key=("model",))


if __name__ == "__main__":
    main()
