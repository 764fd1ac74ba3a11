"""target=openvino beside NNCF, both files run in OpenVINO.

A finished step is kept in the work folder and is not run again.
"""

from benchmarks.result_files import conditions, save
from benchmarks.targets import prepare, quantize, score_in_openvino
from benchmarks.workspace import Workspace, parser_for, required

_NAMES = ("resnet50", "distilbert-sst2")
_TOOLS = {"openvino": "quantmill", "nncf": "nncf"}
_LATENCY_SECONDS = 15


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--only", nargs="+", choices=_NAMES, default=_NAMES)
    parser.add_argument("--untimed", action="store_true", help="stop before the timing, which needs a quiet machine")
    workspace, versions = Workspace(parser.parse_args()), {}
    for name in workspace.options.only:
        folder, samples = prepare(workspace, name)
        required(quantize(workspace, samples, folder / "openvino", target="openvino"), "quantmill")
        versions |= required(workspace.quantize(name, "nncf", samples, folder / "nncf"), "NNCF")["versions"]
        scores = {tool: required(score_in_openvino(workspace, folder, tool), "Scoring") for tool in _TOOLS}
        versions |= scores["nncf"]["versions"]
        if workspace.options.untimed:
            continue
        files = {"float": samples["settings"]["model.path"]} | {tool: folder / tool / "model.onnx" for tool in _TOOLS}
        timing = dict(files=files, sample=folder / "one.npz", seconds=_LATENCY_SECONDS)
        ms = required(workspace.job("in_openvino.latency", folder / "latency.json", **timing), "Timing")["ms"]
        rows = [
            {"model": name, "tool": tool, "score": scores[file]["score"], "sqnr_db": scores[file]["sqnr_db"]}
            | {"speed": ms["float"] / ms[file], "speed_over_peer": ms["nncf"] / ms[file] if file != "nncf" else None}
            for file, tool in _TOOLS.items()
        ]
        save(workspace.options.results / "against_nncf.json", rows, conditions(versions), key=("model", "tool"))


if __name__ == "__main__":
    main()
