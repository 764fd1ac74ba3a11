"""What the default target's pair limit costs: its files beside the full-range ones of `onnxruntime-vnni`.

Run it on x86 without VNNI. It shares the default target's files with `benchmarks.compare`.
"""

import sys

from benchmarks.models import MODELS
from benchmarks.page import has_vnni, rewrite, table
from benchmarks.workspace import ROOT, Workspace, parser_for, required

_MAIN = [name for name, model in MODELS.items() if model.timed]
_TARGETS = {"quantmill": {}, "full-range": {"target": "onnxruntime-vnni"}}
_SECONDS = 10.0
_HEADER = [
    "Model",
    "Score, float → default",
    "Default, dB",
    "Full range with VNNI, dB",
    "Full range without, dB",
    "Times smaller",
    "Speed over float",
    "Speed over full range",
]


def measure(workspace: Workspace, name: str) -> list[str]:
    folder = workspace.options.work / "compare" / name
    samples = workspace.samples(name, folder)
    files = {"float": samples["settings"]["model.path"]} | {tool: folder / tool / "model.onnx" for tool in _TARGETS}
    for tool, choices in _TARGETS.items():
        required(workspace.quantize(name, "quantmill", samples, folder / tool, verify="none", **choices), "Quantizing")
    source, default, exact = (required(workspace.score(name, folder, *item), "Scoring") for item in files.items())
    saturated = required(workspace.score(name, folder, "saturated", files["full-range"]), "Scoring")
    (path := folder / "saturation-latency.json").unlink(missing_ok=True)
    timing = workspace.job("running.latency", path, files=files, sample=folder / "one.npz", seconds=_SECONDS)
    ms = required(timing, "Timing")["ms"]
    return [
        MODELS[name].title,
        f"{source['score']:.1f} → {default['score']:.1f}",
        *(f"{scored['sqnr_db']:.1f}" for scored in (default, exact, saturated)),
        f"{source['bytes'] / default['bytes']:.2f}",
        *(f"{ms[other] / ms['quantmill']:.2f}" for other in ("float", "full-range")),
    ]


def main() -> None:
    parser = parser_for(__doc__)
    parser.set_defaults(docs=ROOT / "docs" / "runtimes.md")
    parser.add_argument("--only", nargs="+", choices=_MAIN, default=_MAIN, metavar="MODEL")
    options = parser.parse_args()
    if has_vnni():
        sys.exit("This processor has VNNI, so no kernel saturates. Run this on one without.")
    workspace = Workspace(options)
    rewrite(options.docs, "saturation", [table(_HEADER, [measure(workspace, name) for name in options.only])])


if __name__ == "__main__":
    main()
