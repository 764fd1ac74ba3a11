"""ResNet-18 through the `quantmill` command with default settings, beside ONNX Runtime's quantizer.

Exits with 1 if a figure misses its bar.
"""

import sys

from benchmarks.page import rewrite, table, verdict
from benchmarks.workspace import Workspace, emptied, parser_for, required

_NAME, _OURS, _PEER = "resnet18", "quantmill", "ort-static"
_FLOAT_CONVS = ("Conv", "FusedConv", "NhwcConv", "NhwcFusedConv")
_LATENCY_SECONDS = 8


def main() -> int:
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

    def measured(tool: str) -> list[float]:
        kernels = workspace.job("running.kernels", folder / tool / "kernels.json", model=files[tool])
        ops, score = required(kernels, "Listing the kernels")["ops"], scores[tool]
        return [
            round(scores["float"]["score"] - score["score"], 6),
            score["sqnr_db"],
            scores["float"]["bytes"] / score["bytes"],
            sum(ops.get(op, 0) for op in _FLOAT_CONVS),
            times[_PEER] / times[tool],
        ]

    bars = [
        (f"Points of top-1 lost (float: {scores['float']['score']:.1f})", ".1f", "at most", 1),
        ("SQNR of the logits, dB", ".2f", "at least", 30),
        ("Times smaller", ".2f", "at least", 3.8),
        ("Float Convs in the optimized graph", ".0f", "at most", 0),
        (f"Speed over ONNX Runtime's file ({times['float'] / times[_PEER]:.2f} times float)", ".2f", "at least", 0.95),
    ]
    rows, all_met = [], True
    for (figure, digits, side, bar), ours, theirs in zip(bars, measured(_OURS), measured(_PEER), strict=True):
        met = ours >= bar if side == "at least" else ours <= bar
        rows.append([figure, format(ours, digits), format(theirs, digits), f"{side} {bar}", verdict(met)])
        all_met &= met
    header = ["Figure", "quantmill", "ONNX Runtime static", "Bar", ""]
    parts = [table(header, rows), f"Data: {samples['data']}."]
    rewrite(workspace.options.docs, "resnet18", parts, peer["versions"])
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
