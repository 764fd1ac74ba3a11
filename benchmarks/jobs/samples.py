"""Write out the batches that quantmill calibrates and evaluates on, so that every tool gets the same ones."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from benchmarks.batches import LABELS, Feed
from benchmarks.processes import Record
from quantmill.data import Samples, Split
from quantmill.pipeline.inputs import open_inputs
from quantmill.settings import Settings, build, choice

_OPSET_FOR_PEERS = 13  # The first with a scale for each channel.


def write(settings: dict[str, Any], folder: str, as_arrays: bool, padded_to: int | None) -> Record:
    """With `as_arrays`, data.path becomes data.npz, so that quantmill reads arrays as the peers do."""
    target = Path(folder)
    split = _split(settings)
    _save(target / "evaluation", _feeds(split.verify, padded_to, labelled=True))
    np.savez(target / "one.npz", **next(_feeds(split.verify.with_batch_size(1), padded_to)))
    record = {"evaluation": len(split.verify), "data": split.description}
    if as_arrays:
        everything = Samples(split.fit.source, split.fit.interface, np.arange(len(split.fit.source)), 8)
        _save_joined(target / "data.npz", _feeds(everything, padded_to, labelled=True))
        settings = settings | {"data.path": str(target / "data.npz")}
        split = _split(settings | {"eval.path": None})
        _save_joined(target / "calibration.npz", _feeds(split.calibration, None))
    else:
        _save(target / "calibration", _feeds(split.calibration, None))
    return record | {
        "calibration": len(split.calibration),
        "select": len(split.select),
        "batch_size": split.calibration.batch_size,
        "samples": str(target / ("calibration.npz" if as_arrays else "calibration")),
        "settings": settings,
        "model_for_peers": _lifted(settings["model.path"], target / "lifted.onnx"),
    }


def _split(settings: dict[str, Any]) -> Split:
    sections: dict[str, dict[str, Any]] = {"target": choice("target", "onnxruntime"), "verify": {"method": "none"}}
    for dotted, value in settings.items():
        section, key = dotted.split(".")
        sections.setdefault(section, {})[key] = value
    with tempfile.TemporaryDirectory() as workspace:
        return open_inputs(build(Settings, sections), Path(workspace)).data


def _feeds(samples: Samples, padded_to: int | None, labelled: bool = False) -> Iterator[Feed]:
    for batch in samples.batches():
        feed = dict(batch.inputs)
        if padded_to is not None:
            for name, tokens in feed.items():
                extra = (0, 0), (0, padded_to - tokens.shape[1])
                feed[name] = np.pad(tokens, extra, constant_values=samples.source.padding[name])
        yield feed | ({LABELS: batch.labels} if labelled and batch.labels is not None else {})


def _save(folder: Path, feeds: Iterable[Feed]) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for index, feed in enumerate(feeds):
        np.savez(folder / f"{index:05}.npz", **feed)


def _save_joined(path: Path, feeds: Iterable[Feed]) -> None:
    parts = list(feeds)
    np.savez(path, **{name: np.concatenate([part[name] for part in parts]) for name in parts[0]})


def _lifted(source: str, target: Path) -> str:
    model = onnx.load(source)
    if next(opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx")) >= _OPSET_FOR_PEERS:
        return source
    onnx.save(onnx.version_converter.convert_version(model, _OPSET_FOR_PEERS), target)
    return str(target)
