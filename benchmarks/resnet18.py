"""ResNet-18 through the `quantmill` command with default settings, beside ONNX Runtime's quantizer."""

from benchmarks.processes import Record
from benchmarks.result_files import conditions, save
from benchmarks.workspace import Workspace, emptied, parser_for, required

_NAME, _OURS, _PEER = "resnet18", "quantmill", "ort-static"
_FLOAT_CONVS = ("Conv", "FusedConv", "NhwcConv", "NhwcFusedConv")
_LATENCY_SECONDS = 8


def main() -> None:
    workspace = Workspace(parser_for(__doc__).parse_args())
    folder, photos = emptied(workspace.options.work / _NAME), workspace.options.data / "imagenet"
    source = workspace.settings(_NAME)["model.path"]
    settings = {"model.path": source, "data.path": str(photos / "calib"), "eval.path": str(photos / "val")}
    samples = workspace.samples(_NAME, folder, settings)
    required(workspace.command(settings, folder / _OURS), "quantmill")
    peer = required(workspace.quantize(_NAME, _PEER, samples, folder / _PEER), "quantize_static")

    files = {"float": source} | {tool: folder / tool / "model.onnx" for tool in (_OURS, _PEER)}
    scores = {tool: required(workspace.score(_NAME, folder, tool, file), "Scoring") for tool, file in files.items()}
    timing = dict(files=files, sample=folder / "one.npz", seconds=_LATENCY_SECONDS)
    times = required(workspace.job("running.latency", folder / "latency.json", **timing), "Timing")["ms"]

    def measured(tool: str) -> Record:
        kernels = workspace.job("running.kernels", folder / tool / "kernels.json", model=files[tool])
        ops, score = required(kernels, "Listing the kernels")["ops"], scores[tool]
        return {
            "tool": tool,
            "float_score": scores["float"]["score"],
            "score": score["score"],
            "sqnr_db": score["sqnr_db"],
            "smaller": scores["float"]["bytes"] / score["bytes"],
            "speed": times["float"] / times[tool],
            "speed_over_peer": times[_PEER] / times[tool],
            "float_convs": sum(ops.get(op, 0) for op in _FLOAT_CONVS),
        }

    save(workspace.options.results / "resnet18.json", map(measured, (_OURS, _PEER)), conditions(peer["versions"]))


if __name__ == "__main__":
    main()
