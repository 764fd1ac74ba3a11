"""`target=ncnn`, and the float16 files. Every figure is the run's own, on the evaluation set.

A finished step is kept in the work folder and is not run again.
"""

from importlib.metadata import version
from typing import Any

from benchmarks.result_files import conditions, save
from benchmarks.tasks import CASES
from benchmarks.workspace import Workspace, parser_for, required

_FILES: dict[str, tuple[dict[str, Any], tuple[str, ...]]] = {
    "ncnn": ({"target": "ncnn"}, ("resnet18", "mobilenetv3", "yolox-nano")),
    "fp16": ({"precision": "fp16"}, ("resnet18", "mobilenetv3", "yolox-nano", "distilbert-sst2", "minilm")),
    "w4-float16": ({"precision": "w4", "export.float_type": "float16"}, ("minilm",)),
}
_FIGURES = ("float_score", "score", "sqnr_db", "integer_share", "float32_ops", "speedup")


def _settings(workspace: Workspace, name: str) -> dict[str, Any]:
    if name != "yolox-nano":
        return workspace.settings(name)
    paths = {"model.path": "models/yolox_nano.onnx", "data.path": "coco/calib", "eval.path": "coco/val"}
    return {key: workspace.options.data / path for key, path in paths.items()} | CASES["yolox"].settings


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--files", nargs="+", choices=_FILES, default=list(_FILES))
    workspace = Workspace(options := parser.parse_args())
    for file, name in [(kind, model) for kind in options.files for model in _FILES[kind][1]]:
        folder, settings = options.work / file / name, _settings(workspace, name) | _FILES[file][0]
        made = workspace.job("ours.quantize", folder / "quantize.json", settings=settings, output_dir=folder)
        metrics = required(made, f"Quantizing {name}")["metrics"]
        size = sum(part.stat().st_size for part in folder.glob("ncnn/*.[bp]*")) or 1e6 * metrics["size_mb"]
        row = {"model": name, "file": file, "smaller": 1e6 * metrics["float_size_mb"] / size}
        row |= {key: metrics.get(key) for key in _FIGURES}
        save(options.results / "runtimes.json", [row], conditions({"ncnn": version("ncnn")}), key=("model", "file"))


if __name__ == "__main__":
    main()
