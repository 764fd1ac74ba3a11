"""The equivalence check: ONNX Runtime must give the same outputs for a cleaned graph as for its source."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from quantmill import ort_session
from quantmill.errors import InputError, first_line
from quantmill.graph.editor import is_op
from quantmill.graph.io import protos
from quantmill.graph.io.writer import lean_options, skeleton_of
from quantmill.graph.nodes import name_of
from quantmill.graph.passes.dead_code import is_inference_dropout
from quantmill.graph.passes.upcast import types_to_replace

_RANDOM_OPS = (
    *("Bernoulli", "Dropout", "Multinomial"),
    *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
)
# The relative error that float rounding alone explains, by the coarsest type in the source.
_TOLERANCES = {ir.DataType.BFLOAT16: 1e-1, ir.DataType.FLOAT16: 3e-2, ir.DataType.FLOAT: 1e-3}
_NEGLIGIBLE = 1e-4  # Outputs with a smaller root mean square are compared as if they had this one.
_MASKED = 1e30  # Values beyond this stand for infinity, and would hide any error in the rest.
_TIES = 0.02  # The share of indices or flags that float rounding may flip.


def is_random(node: ir.Node) -> bool:
    return is_op(node, *_RANDOM_OPS) and not is_inference_dropout(node)


def run_source(path: Path, probe: Mapping[str, Any]) -> list[Any]:
    with contextlib.suppress(Exception):  # A few graphs run only once they are optimized.
        return ort_session.open_session(path, lean_options()).run(None, dict(probe))
    try:
        return ort_session.open_session(path, lean_options(optimize=True)).run(None, dict(probe))
    except Exception as error:
        raise InputError(
            f"ONNX Runtime cannot run {path} on the first batch of data: {first_line(error)}. "
            "Check the data's shapes and types against the model's inputs."
        ) from error


class Reference:
    """What the source computes on one batch. Holds no session."""

    def __init__(self, model: ir.Model, probe: Mapping[str, Any], results: list[Any] | None) -> None:
        """Without `results`, those of `model` itself count."""
        self._probe, self._expected = dict(probe), results or []
        types = *types_to_replace(model), ir.DataType.FLOAT
        self._tolerance = next(limit for dtype, limit in _TOLERANCES.items() if dtype in types)
        if results is None or any(map(is_random, model.graph.all_nodes())):
            # The file's random ops cannot be seeded, but those of the graph as it was read can.
            with contextlib.suppress(Exception):  # A graph that does not run fails every check, and is reported then.
                self._expected = _run_graph(model, self._probe)

    def require_same(self, model: ir.Model) -> None:
        """Raise if the model does not run, or an output differs from the source's."""
        results = _run_graph(model, self._probe)
        for value, expected, found in zip(model.graph.outputs, self._expected, results, strict=True):
            if not agrees(expected, found, self._tolerance):
                raise ValueError(f"the output '{value.name}' changed")


def require_runnable(model: ir.Model, feed: Mapping[str, Any]) -> None:
    """Raise `InputError` if ONNX Runtime loads the model, and cannot run it on this batch."""
    try:
        run = _runner(model)
    except Exception:
        return
    ort_session.blaming_samples(run)(feed)


def _run_graph(model: ir.Model, probe: Mapping[str, Any]) -> list[Any]:
    results = _runner(model)(probe)
    return [results[name_of(value)] for value in model.graph.outputs]


def _runner(model: ir.Model) -> ort_session.Runner:
    proto, weights = skeleton_of(model)
    for node in protos.all_nodes(proto):
        _seed(node)
    run = ort_session.runner_of(ort_session.open_session(proto.SerializeToString(), lean_options()))
    return lambda feed: run({**feed, **{name: tensor.numpy() for name, tensor in weights.items()}})


def _seed(node: onnx.NodeProto) -> None:
    if node.op_type not in _RANDOM_OPS or node.domain or any(item.name == "seed" for item in node.attribute):
        return
    if node.op_type != "Dropout":
        node.attribute.append(onnx.helper.make_attribute("seed", 1.0))
    elif len(node.input) > 2:
        node.attribute.append(onnx.helper.make_attribute("seed", 1))


def agrees(expected: Any, found: Any, tolerance: float) -> bool:
    """Compare two outputs: tensors, or sequences and maps of them."""
    if isinstance(expected, dict):
        return expected.keys() == found.keys() and agrees(
            np.array(list(expected.values())), np.array([found[key] for key in expected]), tolerance
        )
    if isinstance(expected, list):
        return len(expected) == len(found) and all(
            agrees(a, b, tolerance) for a, b in zip(expected, found, strict=True)
        )
    expected, found = np.asarray(expected), np.asarray(found)
    if expected.shape != found.shape or expected.dtype != found.dtype:
        return False
    if expected.dtype.kind != "f":
        return np.count_nonzero(expected != found) <= max(_TIES, tolerance) * expected.size
    return _close(expected.astype(np.float64).reshape(-1), found.astype(np.float64).reshape(-1), tolerance)


def _close(expected: np.ndarray, found: np.ndarray, tolerance: float) -> bool:
    ordinary = np.abs(expected) < _MASKED
    masked = ~ordinary & ~np.isnan(expected)
    if not (np.sign(expected[masked]) * found[masked] > np.finfo(np.float16).max).all():  # float16 overflows early.
        return False
    size = max(float(np.linalg.norm(expected[ordinary])), _NEGLIGIBLE * np.sqrt(ordinary.sum()))
    return bool(np.linalg.norm(expected[ordinary] - found[ordinary]) <= tolerance * size)
