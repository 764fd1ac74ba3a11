"""How far ResNet-18's result moves with the draw of its 128 calibration samples from 1,000 photos."""

from benchmarks.result_files import conditions, save
from benchmarks.workspace import Workspace, emptied, parser_for, required

_NAME, _SEEDS = "resnet18", range(5)


def main() -> None:
    workspace = Workspace(options := parser_for(__doc__).parse_args())
    folder, photos = emptied(options.work / "draws"), options.data / "imagenet"
    source = workspace.settings(_NAME)["model.path"]
    settings = {"model.path": source, "data.path": str(photos / "calib"), "eval.path": str(photos / "val")}
    samples, rows = workspace.samples(_NAME, folder, settings), []
    reference = required(workspace.score(_NAME, folder, "float", source), "Scoring")
    for seed in _SEEDS:
        output = folder / f"seed-{seed}"
        drawn = samples | {"settings": samples["settings"] | {"seed": seed}}
        required(workspace.quantize(_NAME, "quantmill", drawn, output, verify="none"), "quantmill")
        scored = required(workspace.score(_NAME, folder, output.name, output / "model.onnx"), "Scoring")
        rows.append(
            {"seed": seed, "float_score": reference["score"], "score": scored["score"], "sqnr_db": scored["sqnr_db"]}
        )
    save(options.results / "draws.json", rows, conditions())


if __name__ == "__main__":
    main()
