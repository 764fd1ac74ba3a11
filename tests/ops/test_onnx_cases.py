"""Every case passes, unless it is listed here or needs an op that ONNX Runtime itself cannot run."""

import re

import ml_dtypes
import numpy as np
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as runtime_state

from quantmill.ops.ort_fallback import run_session
from quantmill.ops.registry import OPS
from quantmill.ort_session import open_session, session_options
from tests.ops.onnx_cases import one_node_cases, onnx_cases
from tests.ops.running import assert_same, run_in_torch

REFUSALS = (
    runtime_state.Fail,
    runtime_state.InvalidArgument,
    runtime_state.InvalidGraph,
    runtime_state.NotImplemented,
    runtime_state.RuntimeException,
)
RANDOM = "bernoulli.*|training_dropout(_default)?(_mask)?"
# Where ONNX's reference and ONNX Runtime disagree, the executor must equal the runtime.
DISAGREEMENTS = {
    r"cast(like)?_FLOAT(16)?_to_U?INT[24](_expanded)?": "Out of range, the cases expect 0; the runtime wraps.",
    "averagepool_1d_dilations_same_(upper|lower)": "Only the reference counts dilation in SAME padding.",
    "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "The reference and the runtime give different averages for the windows that ceil_mode adds."
    ),
}
HALF_PRECISION = np.float16, ml_dtypes.bfloat16


def assert_meets(actual, expected, case):
    """ONNX's tolerance, with a floor of rounding error: 1e-6, or in half precision one unit in the last place of 1."""
    halves = [x.dtype for x in case.expected if isinstance(x, np.ndarray) and x.dtype in HALF_PRECISION]
    floor = max((float(ml_dtypes.finfo(dtype).eps) for dtype in halves), default=1e-6)
    assert_same(actual, expected, case.rtol, max(case.atol, floor))


def run_whole_model(case):
    session = open_session(case.model.SerializeToString(), session_options(optimize=False, threads=1))
    return run_session(session, case.feed)


@pytest.mark.parametrize("case", onnx_cases(), ids=lambda case: case.name)
def test_case(case):
    try:
        actual = run_in_torch(case.model, case.feed)
    except REFUSALS as refusal:
        with pytest.raises(REFUSALS):
            run_whole_model(case)
        pytest.skip(f"ONNX Runtime cannot run this case either: {refusal}")
    if re.fullmatch(RANDOM, case.name):  # The expected values come from numpy's generator.
        assert [(x.dtype, x.shape) for x in actual] == [(x.dtype, x.shape) for x in case.expected]
    elif any(re.fullmatch(pattern, case.name) for pattern in DISAGREEMENTS):
        from_runtime = run_whole_model(case)
        assert_meets(actual, from_runtime, case)
        with pytest.raises(AssertionError):
            assert_meets(from_runtime, case.expected, case)
    else:
        assert_meets(actual, case.expected, case)


@pytest.mark.parametrize("pattern", [RANDOM, *DISAGREEMENTS])
def test_no_exclusion_is_stale(pattern):
    assert any(re.fullmatch(pattern, case.name) for case in onnx_cases())


def test_150_op_types_pass_without_the_runtime(fallbacks):
    native = set()
    for case in one_node_cases():
        op_type = case.model.graph.node[0].op_type
        if op_type in native or ("", op_type) not in OPS or re.fullmatch("|".join([RANDOM, *DISAGREEMENTS]), case.name):
            continue
        fallbacks.clear()
        try:
            actual = run_in_torch(case.model, case.feed)
        except REFUSALS:
            continue
        if not fallbacks:
            assert_meets(actual, case.expected, case)
            native.add(op_type)
    print(f"{len(native)} op types pass natively.")
    assert len(native) >= 150
