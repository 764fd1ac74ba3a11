"""`target=qnn` and ONNX Runtime's own QNN recipe, both run whole in the HTP backend.

The emulator is slow, so it scores the first samples. All of them are scored in ONNX Runtime's CPU provider.
A finished step is kept in the work folder and is not run again.
"""

from benchmarks.models import ALL_MODELS
from benchmarks.processes import Record, kept
from benchmarks.result_files import conditions, reason, save
from benchmarks.targets import prepare
from benchmarks.workspace import Workspace, parser_for

# The activations' bit width, and the batches of 8 that the emulator runs.
_MODELS = {
    "resnet18": (8, 32),
    "mobilenetv3": (16, 25),
    "distilbert-sst2": (16, 12),
    "minilm": (16, 20),
    "vit-base": (16, 1),
}
_TOOLS = ("quantmill", "ONNX Runtime's recipe")


def _measure(workspace: Workspace, name: str, tool: str) -> Record:
    (bits, count), (folder, samples) = _MODELS[name], prepare(workspace, name)
    own = folder / ("qnn-whole" if tool == "quantmill" else "qnn-recipe")
    if tool == "quantmill":
        made = workspace.quantize(name, tool, samples, own, target="qnn", precision=f"w8a{bits}", verify="none")
    else:
        given = dict(model=samples["model_for_peers"], samples=samples["samples"], batch_size=samples["batch_size"])
        made = workspace.job("in_qnn.recipe", own / "quantize.json", bits=bits, output=own / "model.onnx", **given)
    if "failed" in made:
        return {"failed": f"to quantize: `{reason(made['failed'])}`"}
    arguments = dict(model=own / "model.onnx", folder=folder, task=ALL_MODELS[name].score, count=count)
    if "failed" in (scored := workspace.job("in_qnn.score", own / "in_qnn.json", **arguments)):
        return {"failed": f"to run whole: `{reason(scored['failed'])}`"}
    source, on_cpu = (
        kept(folder / "float" / "score.json") or {},
        workspace.score(name, folder, own.name, own / "model.onnx"),
    )
    return {key: scored[key] for key in ("samples", "float_score", "score", "sqnr_db", "versions")} | {
        "smaller": source["bytes"] / (own / "model.onnx").stat().st_size,
        "cpu_float_score": source["score"],
        "cpu_score": on_cpu.get("score"),
        "cpu_sqnr_db": on_cpu.get("sqnr_db"),
    }


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--only", nargs="+", choices=_MODELS, default=list(_MODELS))
    workspace = Workspace(options := parser.parse_args())
    for name in options.only:
        common = {"model": name, "precision": f"w8a{_MODELS[name][0]}"}
        rows = [common | {"tool": tool} | _measure(workspace, name, tool) for tool in _TOOLS]
        versions = {key: value for row in rows for key, value in row.pop("versions", {}).items()}
        save(options.results / "qnn.json", rows, conditions(versions), key=("model", "tool"))


if __name__ == "__main__":
    main()
