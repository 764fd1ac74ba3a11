"""Whole tasks from published models, scored as their users score them, beside ONNX Runtime's own quantizers."""

import shutil
import subprocess
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from benchmarks.processes import ROOT, Record, environment
from benchmarks.result_files import conditions, save
from benchmarks.workspace import Workspace, emptied, parser_for, required
from quantmill.data import first
from quantmill.graph import save_onnx
from quantmill.graph.io.checkpoint import export_checkpoint
from quantmill.graph.io.merged_decoder import split_decoder
from quantmill.graph.io.model_folder import CACHED_STEP, ENCODER, FIRST_STEP, MERGED, ModelFolder, open_folder
from quantmill.graph.io.reader import read_model
from quantmill.metrics.comparison import disagreement
from quantmill.metrics.selection import make_judge
from quantmill.ort_session import open_runner
from quantmill.pipeline.inputs import Inputs, open_inputs
from quantmill.seq2seq.verification import whole_run
from quantmill.seq2seq.writer import served_bytes
from quantmill.settings.keywords import settings_from_keywords
from quantmill.stages.verify.stopwatch import time_pair
from quantmill.usage.generation import Generator

_YOLOX = {"data.resize": "letterbox_top_left", "data.pixel_max": 255, "data.channel_order": "bgr"}
_TIMED = 3  # Samples.


class Case(NamedTuple):
    title: str
    model: str  # The paths are under {data} or {work}.
    data: str
    eval: str
    settings: dict[str, Any]
    peer: str = "dynamic"


_SPEECH, _PHOTOS = ("{work}/speech/calib", "{work}/speech/eval"), ("{data}/coco/calib", "{data}/coco/val")
_TEXTS, _PAIRS = (
    [f"{{work}}/{name}-{part}.{suffix}" for part in ("calib", "eval")]
    for name, suffix in (("texts", "txt"), ("ranking", "csv"))
)
CASES = {
    "whisper": Case("Whisper tiny", "hf://openai/whisper-tiny", *_SPEECH, {}),
    "wav2vec2": Case("wav2vec2 base", "hf://facebook/wav2vec2-base-960h", *_SPEECH, {"data.samples": 32}),
    "t5": Case("T5 small", "hf://google-t5/t5-small", *_TEXTS, {"data.prefix": "translate English to German: "}),
    "reranker": Case("MiniLM reranker", "hf://cross-encoder/ms-marco-MiniLM-L6-v2", *_PAIRS, {}),
    "yolox": Case("YOLOX-nano", "{data}/models/yolox_nano.onnx", *_PHOTOS, _YOLOX, "static"),
    "detr": Case(
        "DETR", "hf://facebook/detr-resnet-50", *_PHOTOS, {"data.resize": 480, "data.max_side": 800}, "static"
    ),
}


def measured(name: str, workspace: Workspace) -> list[Record]:
    case, work = CASES[name], workspace.options.work / "tasks"
    model, data, evaluation = (path.format(data=workspace.options.data, work=work) for path in case[1:4])
    source = _exported(model, work / name / "float")
    settings = {
        "model.path": str(source.path) if model.startswith("hf:") else model,
        "data.path": data,
        "eval.path": evaluation,
        **case.settings,
    }
    ours, theirs = work / name / "quantmill", emptied(work / name / "peer")
    run = required(workspace.job("ours.quantize", work / name / "ours.json", settings=settings, output_dir=ours), name)
    keywords = {key.replace(".", "__"): value for key, value in settings.items()}
    inputs = open_inputs(parsed := settings_from_keywords(keywords), emptied(work / name / "scratch"))
    folders = {
        "float": source,
        "quantmill": open_folder(str(ours)),
        f"ONNX Runtime {case.peer}": _peer(case, source, inputs, theirs),
    }
    samples, scorers, rows = inputs.data.verify, [], []
    for (tool, folder), speed in zip(folders.items(), speeds(list(folders.values()), inputs), strict=True):
        scorers.append(scorer := make_judge(parsed.eval, samples, samples.interface))
        runner = Generator(folder) if folder.generates else open_runner(folder.path / folder.graphs[0])
        for batch in samples.batches():
            scorer.update(runner(batch.inputs), batch)
        row = {"task": case.title, "file": tool, "measure": scorer.name, "score": scorer.result().get("score")}
        row |= {"mb": served_bytes(folder) / 1e6, "seconds": run["seconds"] if tool == "quantmill" else None}
        if tool != "float":
            row |= {"agreement": 100 - disagreement(scorers[0], scorer).points, "speed": speed}
        rows.append(row)
    return rows


def _exported(model: str, path: Path) -> ModelFolder:
    if not model.startswith("hf:"):
        return ModelFolder(Path(model).parent, (Path(model).name,))
    if (path / "export.json").is_file():
        return open_folder(str(path))
    return export_checkpoint(open_folder(model), model, False, emptied(path))


def _peer(case: Case, source: ModelFolder, inputs: Inputs, path: Path) -> ModelFolder:
    """Each decoder step gets an optimized file: in a merged decoder, the tied output layer would stay in float."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        feeds = (batch.inputs for batch in first(inputs.data.calibration, 32).with_batch_size(1).batches())

        def get_next(self) -> Any:
            return next(self.feeds, None)

    graphs = {"model.onnx": read_model(source.path / source.graphs[0])}
    if merged := source.graph(MERGED):
        graphs = {
            ENCODER: graphs["model.onnx"],
            **dict(zip((FIRST_STEP, CACHED_STEP), split_decoder(read_model(merged), MERGED), strict=True)),
        }
    for name, file in source.companions().items():
        shutil.copyfile(file, path / Path(name).name)
    for name, graph in graphs.items():
        save_onnx(graph, plain := path / "float.onnx")
        if graph.opset_imports[""] < 13:
            onnx.save(onnx.version_converter.convert_version(onnx.load(plain), 13), plain)
        quantization.quant_pre_process(plain, plain, skip_symbolic_shape=True)
        # Seven bits a weight, as its documentation advises for processors without VNNI.
        options = dict(per_channel=True, reduce_range=True)
        if case.peer == "static":
            quantization.quantize_static(
                plain, path / name, Reader(), activation_type=quantization.QuantType.QUInt8, **options
            )
        else:
            quantization.quantize_dynamic(plain, path / name, op_types_to_quantize=["MatMul", "Gather"], **options)
        plain.unlink()
    return open_folder(str(path))


def speeds(folders: list[ModelFolder], inputs: Inputs) -> list[float]:
    """The first's time over each one's, in turns and summed over a few samples. All write the float model's text."""
    on_one_thread, generates, times = partial(open_runner, threads=1), folders[0].generates, []
    runners = [
        Generator(each, on_one_thread) if generates else on_one_thread(each.path / each.graphs[0]) for each in folders
    ]
    for batch in first(inputs.data.verify, _TIMED).with_batch_size(1).batches():
        if generates:
            tokens = runners[0].tokens(runners[0].encode(batch.inputs))
            calls = [whole_run(runner, batch.inputs, tokens) for runner in runners]
        else:
            calls = [partial(runner, batch.inputs) for runner in runners]
        times.append(time_pair(calls, 1).medians_ms)
    total = np.sum(times, axis=0)
    return (total[0] / total).tolist()


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.set_defaults(timeout=3600)
    workspace = Workspace(options := parser.parse_args())
    if not (options.work / "tasks" / "ranking-eval.csv").exists():
        script = ROOT / "benchmarks" / "zoo" / "task_data.py"
        places = ["--data", options.data, "--work", options.work / "tasks"]
        subprocess.run([workspace.peer_python, script, *places], env=environment(), check=True)
    for name in options.cases:
        save(options.results / "tasks.json", measured(name, workspace), conditions(), key=("task", "file"))


if __name__ == "__main__":
    main()
