"""The peers at their documented defaults, with a scale for each channel of a weight. Runs in their environment."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path

import onnx

from benchmarks.batches import LABELS, Feed, calibration_feeds
from benchmarks.processes import Record

Quantizer = Callable[[str, list[Feed], str], None]  # Each maker below imports its tool, so that no clock sees that.


def _ort_static(method: str) -> Quantizer:
    from onnxruntime.quantization import CalibrationDataReader, CalibrationMethod, QuantType, quantize_static

    class Reader(CalibrationDataReader):
        def __init__(self, feeds: list[Feed]) -> None:
            self.feeds = iter(feeds)

        def get_next(self) -> Feed | None:
            return next(self.feeds, None)

    # With its default of signed activations, many Convs stay in float on x86, and the peer would be too easy to beat.
    choices = dict(per_channel=True, activation_type=QuantType.QUInt8, calibrate_method=CalibrationMethod[method])
    return lambda model, feeds, output: quantize_static(model, output, Reader(feeds), **choices)


def _ort_dynamic() -> Quantizer:
    from onnxruntime.quantization import quantize_dynamic

    return lambda model, _, output: quantize_dynamic(model, output, per_channel=True)


def _nncf(transformer: bool) -> Quantizer:
    import nncf
    import nncf.onnx.quantization.quantize_model

    kind = nncf.ModelType.TRANSFORMER if transformer else None
    return lambda model, feeds, output: onnx.save(
        nncf.quantize(onnx.load(model), nncf.Dataset(feeds), subset_size=len(feeds), model_type=kind), output
    )


def _aimet() -> Quantizer:
    from aimet_onnx import QuantizationSimModel

    def run(model: str, feeds: list[Feed], output: str) -> None:
        simulation = QuantizationSimModel(onnx.load(model), dummy_input=feeds[0])
        simulation.compute_encodings(feeds)
        onnx.save(simulation.to_onnx_qdq(), output)

    return run


def _preprocessed(model: str, target: Path) -> str:
    """Apply the clean-up that ONNX Runtime recommends, without which it misses weights held in Constant nodes."""
    from onnxruntime.quantization import quant_pre_process

    with suppress(Exception):  # The quantizer may still manage the model as it is.
        quant_pre_process(model, target, skip_symbolic_shape=True)
        return str(target)
    return model


def quantize(
    tool: str, model: str, samples: str, batch_size: int, output: str, transformer: bool, preprocess: bool
) -> Record:
    makers: dict[str, tuple[str, Callable[[], Quantizer]]] = {
        "ort-static": ("onnxruntime", partial(_ort_static, "MinMax")),
        "ort-percentile": ("onnxruntime", partial(_ort_static, "Percentile")),
        "ort-dynamic": ("onnxruntime", _ort_dynamic),
        "nncf": ("nncf", partial(_nncf, transformer)),
        "aimet": ("aimet-onnx", _aimet),
    }
    package, make = makers[tool]
    run = make()
    source = Path(output).with_name("preprocessed.onnx")
    if preprocess and package == "onnxruntime":
        model = _preprocessed(model, source)
    start = time.perf_counter()
    run(model, [] if tool == "ort-dynamic" else calibration_feeds(samples, batch_size), output)
    seconds = time.perf_counter() - start
    source.unlink(missing_ok=True)
    return {"seconds": seconds, "versions": {package: version(package)}}


def with_accuracy_control(
    model: str, samples: str, labelled: str, batch_size: int, drop: float, transformer: bool, output: str
) -> Record:
    """NNCF's own search, for a top-1 that loses at most `drop` points on the `labelled` samples."""
    import nncf
    import nncf.onnx.quantization.quantize_model
    import onnxruntime as ort

    def inputs(item: Feed) -> Feed:
        return {name: array for name, array in item.items() if name != LABELS}

    def top1(candidate: onnx.ModelProto, items: Iterable[Feed]) -> tuple[float, list[float]]:
        runner = ort.InferenceSession(candidate.SerializeToString(), providers=["CPUExecutionProvider"])
        right = [float((runner.run(None, inputs(item))[0].argmax(-1) == item[LABELS]).mean()) for item in items]
        return sum(right) / len(right), right

    start, feeds = time.perf_counter(), calibration_feeds(samples, batch_size)
    result = nncf.quantize_with_accuracy_control(
        onnx.load(model),
        nncf.Dataset(feeds),
        nncf.Dataset(calibration_feeds(labelled, batch_size), inputs),
        top1,
        max_drop=drop / 100,
        subset_size=len(feeds),
        model_type=nncf.ModelType.TRANSFORMER if transformer else None,
    )
    onnx.save(result, output)
    return {"seconds": time.perf_counter() - start, "versions": {"nncf": version("nncf")}}
