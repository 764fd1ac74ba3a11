"""quantmill through its Python API."""

import time
from typing import Any
from unittest import mock

from onnxruntime import InferenceSession

from benchmarks.processes import Record
from quantmill import GateError
from quantmill import quantize as run


def quantize(settings: dict[str, Any], output_dir: str) -> Record:
    keywords = {key.replace(".", "__"): value for key, value in settings.items()}
    model, data, evaluation = (keywords.pop(f"{name}__path", None) for name in ("model", "data", "eval"))
    open_session, openings = InferenceSession.__init__, []

    def open_timed(*arguments: Any, **options: Any) -> None:
        start = time.perf_counter()
        open_session(*arguments, **options)
        openings.append(time.perf_counter() - start)

    with mock.patch.object(InferenceSession, "__init__", open_timed):
        start = time.perf_counter()
        try:
            result = run(model, data, eval=evaluation, output_dir=output_dir, **keywords)
        except GateError as miss:  # The figures are wanted all the same.
            result = miss.result
        times = {"seconds": time.perf_counter() - start, "opening_seconds": sum(openings)}
    return times | {"metrics": result.metrics, "warnings": result.warnings, "notes": result.notes}
