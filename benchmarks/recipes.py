"""Training recipes for ResNet-18 at w4a4, each given the same time, beside Brevitas."""

from typing import Any

from benchmarks.low_bits import overrides, scorer, training_settings
from benchmarks.processes import Record
from benchmarks.result_files import conditions, save
from benchmarks.workspace import Workspace, parser_for, required

_MODEL, _TIMM_NAME = "resnet18", "resnet18.a1_in1k"
_ASYMMETRIC = {"target.weights.symmetric": False, "target.weights.signed": False}
_QDROP = {"train": "adaround", "train.scope": "blocks", "train.drop": 0.5, "refine": "none", "calibration": "mse"}

RECIPES: dict[str, tuple[str, dict[str, Any]]] = {
    "lsq": ("`train=lsq`: GPTQ, then LSQ end to end", {}),
    "adaround": ("`train=adaround`: GPTQ, then AdaRound end to end", {"train": "adaround"}),
    "qdrop": ("QDrop: AdaRound by blocks, asymmetric weights from MSE ranges", _QDROP | _ASYMMETRIC),
    "brevitas": ("Brevitas: GPTQ, then LSQ end to end with our loss", {}),
}


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--minutes", type=float, default=3, help="of training; Brevitas gets the whole time of `lsq`")
    parser.add_argument("--note", help="what else to record of the conditions")
    parser.set_defaults(timeout=7200)
    workspace = Workspace(options := parser.parse_args())
    folder = options.work / f"recipes-{options.minutes:g}"
    settings = training_settings(workspace, _MODEL, folder)
    score, runs = scorer(workspace, _MODEL, settings, folder), dict[str, Record]()
    common = settings | overrides("w4a4-lsq") | {"train.max_minutes": options.minutes, "verify": "none"}
    del common["eval.path"]
    for name, (title, choices) in RECIPES.items():
        path, file = folder / name / "quantize.json", folder / name / "model.onnx"
        if name == "brevitas":
            given = dict(name=_TIMM_NAME, photos=settings["data.path"], bits=4, seconds=runs["lsq"]["seconds"])
            run = workspace.job("in_brevitas.quantize", path, python=workspace.peer_python, output=file, **given)
        else:
            run = workspace.job("ours.quantize", path, settings=common | choices, output_dir=file.parent)
        runs[name], scored = required(run, title), score(file)
        row = {"recipe": title, "score": scored["score"], "sqnr_db": scored["sqnr_db"], "minutes": run["seconds"] / 60}
        save(options.results / "recipes.json", [row], conditions(run.get("versions"), options.note), key=("recipe",))


if __name__ == "__main__":
    main()
