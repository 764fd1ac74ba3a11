"""How close a file comes to the float model. quantmill's verification has no part in it."""

import platform
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from benchmarks.batches import LABELS, Feed, batches, load
from benchmarks.processes import Record, has_vnni

_VALUES_AT_ONCE = 2**20


def session(model: str | bytes, threads: int = 0, optimized: str = "", exact: bool = False) -> ort.InferenceSession:
    """With `exact`, an x86 processor without VNNI takes slower kernels that give what one with VNNI does."""
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads, options.optimized_model_filepath = 3, threads, optimized
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if exact and platform.machine() == "x86_64" and not has_vnni():
        options.add_session_config_entry("session.x64quantprecision", "1")
        model = _with_unsigned_weights(model)
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def _with_unsigned_weights(model: str | bytes) -> bytes:
    """The runtime's own switch skips the subgraphs of If and Loop."""
    import onnx_ir as ir

    from quantmill.stages.verify.runners import make_weights_unsigned

    graph = ir.from_proto(onnx.load(model) if isinstance(model, str) else onnx.load_from_string(model))
    make_weights_unsigned(graph)
    return ir.to_proto(graph).SerializeToString()


def score(model: str, folder: str, task: str | None, compared: list[str], is_source: bool, exact: bool) -> Record:
    """Score `model` on the batches in `folder`. The source goes first, and leaves its outputs there for the others."""
    references = Path(folder, "reference")
    if is_source:
        shutil.rmtree(references, ignore_errors=True)
        references.mkdir()
    runner = session(model, exact=exact)
    record: Record = {"interface": _interface(runner), "bytes": _size(Path(model))}
    names = compared or [output.name for output in runner.get_outputs()]
    if compared:
        runner = session(_exposing(model, compared), exact=exact)
    energies, answers, labels = np.zeros((len(names), 2)), [], []
    for index, feed in enumerate(batches(Path(folder, "evaluation"))):
        labels.append(feed.pop(LABELS, None))
        outputs = runner.run(names, feed)
        if task == "Spearman":
            outputs = [_mean_pooled(outputs[0], feed["attention_mask"])]
        answers.append(_answers(task, outputs[0], feed))
        if is_source:
            np.savez(references / f"{index:05}.npz", *outputs)
        else:
            pairs = zip(load(references / f"{index:05}.npz").values(), outputs, strict=True)
            energies += [_energies(expected, actual) for expected, actual in pairs]
    if task is not None:
        record["score"] = _task_score(task, np.concatenate(answers), np.concatenate(labels))
    if not is_source:
        if not np.isfinite(energies).all():
            raise ValueError("the file's outputs are not finite")
        with np.errstate(divide="ignore"):
            record["sqnr_db"] = float(np.min(10 * np.log10(energies[:, 0] / energies[:, 1])))
    return record


def _interface(runner: ort.InferenceSession) -> list[list[Any]]:
    """Names, types and fixed sizes. A free axis may go by any name."""
    return [
        [[port.name, port.type, [size if isinstance(size, int) else None for size in port.shape]] for port in ports]
        for ports in (runner.get_inputs(), runner.get_outputs())
    ]


def _size(model: Path) -> int:
    return sum(file.stat().st_size for file in (model, model.with_suffix(".onnx.data")) if file.exists())


def _exposing(path: str, names: list[str]) -> bytes:
    model = onnx.load(path)
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return model.SerializeToString()


def _energies(expected: np.ndarray, actual: np.ndarray) -> tuple[float, float]:
    """Return the sums of squares of the signal and the error: in float64, and in pieces, as logits can be huge."""
    if expected.shape != actual.shape:
        raise ValueError(f"an output has shape {actual.shape}, where the float model's has {expected.shape}")
    signal = noise = 0.0
    expected, actual = expected.ravel(), actual.ravel()
    for start in range(0, expected.size, _VALUES_AT_ONCE):
        piece = expected[start : start + _VALUES_AT_ONCE].astype(np.float64)
        signal += np.square(piece).sum()
        noise += np.square(piece - actual[start : start + _VALUES_AT_ONCE]).sum()
    return signal, noise


def _mean_pooled(hidden: np.ndarray, mask: np.ndarray) -> np.ndarray:
    return (hidden * mask[..., None]).sum(axis=1) / mask.sum(axis=1, keepdims=True)


def _answers(task: str | None, output: np.ndarray, feed: Feed) -> np.ndarray | None:
    """Return what the task needs of a batch: winners, embeddings or each token's loss."""
    if task == "perplexity":
        rows = zip(output, feed["input_ids"], strict=True)
        return np.concatenate([_losses(logits[:-1], tokens[1:]) for logits, tokens in rows])
    return output.argmax(axis=-1) if task == "top-1" else output if task == "Spearman" else None


def _losses(logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=1, keepdims=True)
    return np.log(np.exp(shifted).sum(axis=1, dtype=np.float64)) - shifted[np.arange(len(targets)), targets]


def _task_score(task: str, answers: np.ndarray, labels: np.ndarray) -> float:
    if task == "top-1":
        return 100 * float(np.mean(answers == labels))
    if task == "perplexity":
        return float(np.exp(answers.mean()))
    from scipy.stats import spearmanr

    # The two sentences of a pair follow each other, and a label starts with their similarity.
    directions = answers / np.linalg.norm(answers, axis=1, keepdims=True)
    return 100 * float(spearmanr((directions[::2] * directions[1::2]).sum(axis=1), labels[::2, 0]).statistic)
