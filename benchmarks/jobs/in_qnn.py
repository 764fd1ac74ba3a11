"""ONNX Runtime's own recipe for QNN, and files scored in the HTP backend. quantmill has no part in either."""

import itertools
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from benchmarks.batches import LABELS, Feed, batches, calibration_feeds
from benchmarks.jobs.scoring import _answers, _energies, _mean_pooled, _task_score
from benchmarks.processes import Record

_OPSET = 21  # The recipe fuses a LayerNormalization only from opset 17 on, and 16 bits need 21.


def recipe(model: str, samples: str, batch_size: int, bits: int, output: str) -> Record:
    """As its documentation has it, with per-channel weights for a CNN. With those, MiniLM does not run whole."""
    from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize
    from onnxruntime.quantization.execution_providers.qnn import get_qnn_qdq_config, qnn_preprocess_model

    feeds = iter(calibration_feeds(samples, batch_size))

    class Reader(CalibrationDataReader):
        def get_next(self) -> Feed | None:
            return next(feeds, None)

    lifted, prepared = (Path(output).with_name(name) for name in ("lifted.onnx", "prepared.onnx"))
    onnx.save(onnx.version_converter.convert_version(onnx.load(model), _OPSET), lifted)
    source = prepared if qnn_preprocess_model(lifted, prepared, fuse_layernorm=True) else lifted
    activations = QuantType.QUInt16 if bits == 16 else QuantType.QUInt8
    has_attention = any(node.op_type == "Softmax" for node in onnx.load(source).graph.node)
    weights = {} if has_attention else dict(weight_type=QuantType.QInt8, per_channel=True)
    config = get_qnn_qdq_config(source, Reader(), activation_type=activations, **weights)
    quantize(source, output, config)
    return {}


def score(model: str, folder: str, task: str, count: int) -> Record:
    """Score the first `count` batches, with no fallback to the CPU, against what `scoring.score` left in `folder`."""
    pairs = zip(batches(Path(folder, "evaluation")), batches(Path(folder, "reference")), strict=True)
    session, energies, labels, answers, expected = None, np.zeros(2), [], [], []
    for feed, reference in itertools.islice(pairs, count):
        labels.append(feed.pop(LABELS))
        session = session or _session(model, feed)
        rows = ({name: array[at : at + 1] for name, array in feed.items()} for at in range(len(labels[-1])))
        output, wanted = np.concatenate([session.run(None, row)[0] for row in rows]), next(iter(reference.values()))
        output = _mean_pooled(output, feed["attention_mask"]) if task == "Spearman" else output
        energies += _energies(wanted, output)
        answers.append(_answers(task, output, feed))
        expected.append(_answers(task, wanted, feed))
    truth = np.concatenate(labels)
    return {
        "samples": len(truth),
        "float_score": _task_score(task, np.concatenate(expected), truth),
        "score": _task_score(task, np.concatenate(answers), truth),
        "sqnr_db": float(10 * np.log10(energies[0] / energies[1])),
        "versions": {"onnxruntime-qnn": version("onnxruntime-qnn")},
    }


def _session(model: str, feed: Feed) -> ort.InferenceSession:
    import onnxruntime_qnn

    ort.register_execution_provider_library("QNNExecutionProvider", onnxruntime_qnn.get_library_path())
    options = ort.SessionOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    for port in onnx.load(model).graph.input:
        for size, fixed in zip(port.type.tensor_type.shape.dim, (1, *feed[port.name].shape[1:]), strict=True):
            if size.dim_param:
                options.add_free_dimension_override_by_name(size.dim_param, fixed)
    devices = [device for device in ort.get_ep_devices() if device.ep_name == "QNNExecutionProvider"]
    options.add_provider_for_devices(devices, {"backend_path": onnxruntime_qnn.get_qnn_htp_path()})
    return ort.InferenceSession(model, options, enable_fallback=False)
