"""ONNX Runtime: its sessions, its op schemas, and whether its 8-bit kernels saturate on this processor."""

from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx.parser
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from quantmill.errors import InputError, first_line, is_out_of_memory

Runner = Callable[[Mapping[str, Any]], dict[str, Any]]

_FATAL_ONLY = 4  # Errors reach us as exceptions, so the runtime's own log would only repeat them.


def session_options(*, optimize: bool = True, threads: int = 0) -> ort.SessionOptions:
    """Return options for a session on `threads` threads; 0 means one a core, for a session that is not timed."""
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = threads
    # A spinning pool starves torch and the other session, which run in turn with this one.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.enable_mem_pattern = threads > 0  # From the second batch on, it takes half as much memory again.
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


def open_session(model: Path | bytes, options: ort.SessionOptions | None = None) -> ort.InferenceSession:
    ort.set_default_logger_severity(_FATAL_ONLY)
    source = str(model) if isinstance(model, Path) else model
    return ort.InferenceSession(source, options or session_options(), providers=["CPUExecutionProvider"])


def runner_of(session: ort.InferenceSession) -> Runner:
    """Return a function from inputs by name to outputs by name."""
    names = [output.name for output in session.get_outputs()]
    return lambda feed: dict(zip(names, session.run(None, feed), strict=True))


def open_runner(model: Path, threads: int = 0) -> Runner:
    return runner_of(open_session(model, session_options(threads=threads)))


def blaming_samples(run_float: Runner) -> Runner:
    """The float model is known to run, so where it fails on a batch, the batch is at fault."""

    def run(feed: Mapping[str, Any]) -> dict[str, Any]:
        try:
            return run_float(feed)
        except Exception as error:  # The runtime's exceptions share no narrower base.
            if is_out_of_memory(error):
                raise
            raise InputError(
                f"The model cannot run one of the samples, in a batch of {shapes_of(feed)}: {first_line(error)}. "
                "Check their type and shape, and leave out those that are too short or too long for it; for text, "
                "check data.max_length and the ids."
            ) from error

    return run


def shapes_of(feed: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {list(getattr(array, 'shape', ()))}" for name, array in feed.items())


@cache
def operator_schemas() -> dict[tuple[str, str], Any]:
    """Return the newest schema of each op that the runtime knows, by domain and name."""
    schemas = sorted(get_all_operator_schema(), key=lambda schema: schema.since_version)
    return {(schema.domain, schema.name): schema for schema in schemas}


@cache
def processor_saturates() -> bool:
    """Run the kernel itself: a virtual machine may hide instructions that the processor's name suggests."""
    text = "probe (uint8[16,16] x) => (int32[16,16] y) { y = MatMulInteger(x, w) }"
    model = onnx.parser.parse_model(f'<ir_version: 7, opset_import: ["" : 13]> {text}')
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.full((16, 16), 127, np.int8), "w"))
    (result,) = open_session(model.SerializeToString()).run(None, {"x": np.full((16, 16), 255, np.uint8)})
    return bool((result != 255 * 127 * 16).any())
