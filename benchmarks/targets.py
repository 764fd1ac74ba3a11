"""Every target's 8-bit file on ResNet-18 and DistilBERT, with default settings.

A finished step is kept in the work folder and is not run again.
"""

from pathlib import Path

from benchmarks.processes import Record, kept
from benchmarks.result_files import conditions, reason, save
from benchmarks.workspace import Workspace, parser_for, required
from quantmill.settings import choice_names

_NAMES = ("resnet18", "distilbert-sst2")
_ELSEWHERE = ("ncnn", "onnxruntime-cuda", "qnn")  # In qnn.py and runtimes.py.
_FILES = {name: dict(target=name) for name in choice_names("target") if name not in _ELSEWHERE} | {
    "tensorrt-fp8": dict(target="tensorrt", precision="fp8")
}


def prepare(workspace: Workspace, name: str) -> tuple[Path, Record]:
    """Return a model's folder and its samples, with the float model scored."""
    folder = workspace.options.work / "targets" / name
    samples = workspace.samples(name, folder)
    required(workspace.score(name, folder, "float", samples["settings"]["model.path"]), "Scoring the float model")
    return folder, samples


def quantize(workspace: Workspace, samples: Record, folder: Path, **choices: str) -> Record:
    """Without `eval.path`, quantmill verifies the file on held-out samples, and the benchmark scores it."""
    settings = {key: value for key, value in samples["settings"].items() if key != "eval.path"} | choices
    return workspace.job("ours.quantize", folder / "quantize.json", settings=settings, output_dir=folder)


def score_in_openvino(workspace: Workspace, folder: Path, tool: str) -> Record:
    arguments = dict(model=folder / tool / "model.onnx", folder=folder)
    return workspace.job("in_openvino.score", folder / tool / "score.json", **arguments)


def _measure(workspace: Workspace, name: str, file: str) -> Record:
    folder, samples = prepare(workspace, name)
    if "failed" in (made := quantize(workspace, samples, folder / file, **_FILES[file])):
        return {"failed": f"to quantize: `{reason(made['failed'])}`"}
    if file == "openvino":
        scored = score_in_openvino(workspace, folder, file)
    else:
        scored = workspace.score(name, folder, file, folder / file / "model.onnx")
    if "failed" in scored:
        return {"failed": f"to give a usable file: `{reason(scored['failed'])}`"}
    source = kept(folder / "float" / "score.json") or {}
    return {
        "float_score": source["score"],
        "score": scored["score"],
        "sqnr_db": scored["sqnr_db"],
        "smaller": source["bytes"] / scored["bytes"],
        "integer_share": made["metrics"].get("integer_share"),
    }


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--only", nargs="+", choices=_NAMES, default=_NAMES)
    parser.add_argument("--files", nargs="+", choices=_FILES, default=list(_FILES))
    workspace = Workspace(options := parser.parse_args())
    for name in options.only:
        rows = [{"model": name, "file": file} | _measure(workspace, name, file) for file in options.files]
        save(options.results / "targets.json", rows, conditions(), key=("model", "file"))


if __name__ == "__main__":
    main()
