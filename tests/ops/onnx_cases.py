"""ONNX's own operator test cases."""

import warnings
from dataclasses import dataclass
from functools import cache

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases


@dataclass(frozen=True)
class Case:
    name: str
    model: onnx.ModelProto
    feed: dict
    expected: list
    rtol: float
    atol: float


@cache
def onnx_cases():
    state = np.random.get_state()
    np.random.seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They overflow and divide by zero on purpose.
        collected = collect_testcases(None)
    np.random.set_state(state)
    return [_case(case) for case in collected]


def one_node_cases():
    return [case for case in onnx_cases() if len(case.model.graph.node) == 1]


def _case(case):
    ((inputs, outputs),) = case.data_sets
    feed = {port.name: _array(value) for port, value in zip(case.model.graph.input, inputs, strict=True)}
    return Case(case.name.removeprefix("test_"), case.model, feed, _array(list(outputs)), case.rtol, case.atol)


def _array(value):
    if isinstance(value, list):
        return [_array(item) for item in value]
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return None if value is None else np.asarray(value)
