"""Models under 8 bits, each from its experiment file, and what calibration, refinement and training contribute."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import yaml

from benchmarks.models import ALL_MODELS
from benchmarks.processes import ROOT, Record, kept
from benchmarks.result_files import conditions, save
from benchmarks.workspace import Workspace, emptied, parser_for, required

_MAX_SAMPLES = 1000
_LATENCY_SECONDS = 5
_QUICK = dict(calibration="minmax", refine="none", verify="none")
_YOLOX_PIXELS = {"data.resize": "letterbox", "data.mean": 0, "data.pixel_max": 255, "data.channel_order": "bgr"}


@dataclass(frozen=True)
class Row:
    model: str
    experiment: str
    speed_of: str | None = None  # The file that it is timed against: "INT8" or "float".

    @property
    def name(self) -> str:
        return f"{self.model}-{self.experiment}"


ROWS = [
    Row("resnet18", "w4a8-lsq", "INT8"),
    Row("resnet18", "w4a4-lsq"),
    Row("resnet18", "w4a4-pact"),
    Row("resnet18", "w2a4-lsq"),
    Row("mobilenetv3", "w4a8-lsq"),
    Row("yolox-nano", "integer-lsq"),
    Row("distilbert-sst2", "w4a8-lsq", "float"),
    Row("distilgpt2", "w4", "float"),
]


def overrides(experiment: str) -> dict[str, str]:
    content = yaml.safe_load((ROOT / "conf" / "experiment" / f"{experiment}.yaml").read_text(encoding="utf-8"))
    groups = {key.rpartition("/")[2]: name for entry in content.pop("defaults", []) for key, name in entry.items()}
    return groups | content


def training_settings(workspace: Workspace, model: str, folder: Path) -> dict[str, Any]:
    """The zoo keeps just enough samples to calibrate on. Training gets more."""
    data = workspace.options.data
    if model == "yolox-nano":
        photos = emptied(folder / "photos")
        for file in (*(data / "coco" / "calib").iterdir(), *(data / "imagenet" / "calib").iterdir()):
            if file.suffix != ".csv":
                shutil.copyfile(file, photos / file.name)
        paths = {"model.path": data / "models" / "yolox_nano.onnx", "data.path": photos, "eval.path": data / "coco/val"}
        return paths | _YOLOX_PIXELS
    settings = workspace.settings(model)
    if model in ("resnet18", "mobilenetv3"):
        settings["data.path"] = str(data / "imagenet" / "calib")
    elif model == "distilbert-sst2":
        lines = (data / "sst2" / "train.tsv").read_text(encoding="utf-8").splitlines(keepends=True)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "train.tsv").write_text("".join(lines[: _MAX_SAMPLES + 1]), encoding="utf-8")
        settings["data.path"] = str(folder / "train.tsv")
    return settings


def scorer(workspace: Workspace, model: str, settings: dict[str, Any], folder: Path) -> Callable[[Path], Record]:
    """Score the float model, and return a function that scores a model.onnx in a subfolder."""

    def score(file: Path, tool: str) -> Record:
        if ALL_MODELS[model].score != "mAP":
            return required(workspace.score(model, folder, tool, file), "Scoring")
        given = dict(model=file, source=settings["model.path"], coco=workspace.options.data / "coco")
        path = folder / tool / "score.json"
        return required(workspace.job("detection.score", path, python=workspace.peer_python, **given), "Scoring")

    written = dict(settings=settings, folder=folder, as_arrays=False, padded_to=ALL_MODELS[model].padded_to)
    required(workspace.job("samples.write", folder / "samples.json", **written), "Writing the samples")
    score(settings["model.path"], "float")
    return lambda file: score(file, str(file.parent.relative_to(folder)))


def measure(workspace: Workspace, row: Row, folder: Path) -> None:
    options, settings = workspace.options, training_settings(workspace, row.model, folder)
    source, choices = settings["model.path"], overrides(row.experiment) | {"device": options.device}
    choices |= {"train.steps": options.steps} if options.steps else {}
    score, output = scorer(workspace, row.model, settings, folder), folder / row.experiment
    run = workspace.job("staged.quantize", output / "quantize.json", settings=settings | choices, output_dir=output)
    required(run, row.name)
    for file in output.rglob("model.onnx"):
        score(file)
    if row.speed_of is None:
        return
    if row.speed_of == "INT8":  # Its speed does not depend on how it was refined.
        samples = kept(folder / "samples.json") or {}
        required(workspace.quantize(row.model, "quantmill", samples, folder / "int8", **_QUICK), "The INT8 file")
        source = folder / "int8" / "model.onnx"
    timing = dict(files={"ours": output / "model.onnx", "other": source}, sample=folder / "one.npz")
    workspace.job("running.latency", output / "latency.json", **timing, seconds=_LATENCY_SECONDS)


def figures(row: Row, folder: Path) -> Record:
    output = folder / row.experiment
    source, final = (kept(path / "score.json") or {} for path in (folder / "float", output))
    calibrated, refined = (kept(output / stage / "score.json") for stage in ("calibrated", "refined"))
    run, times = kept(output / "quantize.json") or {}, kept(output / "latency.json")
    stages = {"calibrated": calibrated or final, "refined": refined or final}
    return {
        "model": row.model,
        "experiment": row.experiment,
        "float_score": source["score"],
        **{f"{stage}_score": scored["score"] for stage, scored in stages.items()},
        **{f"{stage}_db": scored["sqnr_db"] for stage, scored in stages.items()},
        "score": final["score"],
        "sqnr_db": final["sqnr_db"],
        "is_withdrawn": refined is not None and refined["sqnr_db"] == final["sqnr_db"],
        "smaller": source["bytes"] / final["bytes"],
        "speed": times and times["ms"]["other"] / times["ms"]["ours"],
        "speed_of": row.speed_of,
        "minutes": run["seconds"] / 60,
    }


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--only", nargs="*", choices=[row.name for row in ROWS], help="rows to run; others are kept")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--redo", action="store_true", help="forget the chosen rows' results first")
    parser.add_argument("--steps", type=int, help="of training, in place of the default")
    parser.add_argument("--note", help="what else to record of the conditions")
    parser.set_defaults(timeout=7200)
    workspace = Workspace(options := parser.parse_args())
    work = options.work / f"low-bits-{options.device}"
    where = (
        options.note if options.device == "cpu" else f"Quantized on {torch.cuda.get_device_name()}, and run on the CPU"
    )
    where = "; ".join(filter(None, [options.steps and f"`train.steps={options.steps}`", where])) or None
    file = options.results / f"low_bits_{options.device}.json"
    for row in ROWS:
        if options.only is None or row.name in options.only:
            if options.redo:
                shutil.rmtree(work / row.model / row.experiment, ignore_errors=True)
            measure(workspace, row, work / row.model)
            save(file, [figures(row, work / row.model)], conditions(settings=where), key=("model", "experiment"))


if __name__ == "__main__":
    main()
