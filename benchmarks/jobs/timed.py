"""A whole run of quantmill, with the processor time of each stage."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any
from unittest import mock

from onnxruntime import InferenceSession

from benchmarks.jobs import ours
from benchmarks.processes import Record
from quantmill import api
from quantmill.pipeline.memory_runner import MemoryRunner


def quantize(settings: dict[str, Any], output_dir: str) -> Record:
    """`cpu_seconds` has the whole `run`, each stage, `publish`, and the time in ONNX Runtime's `inference` by stage."""
    seconds, running = Counter[str](), list[str]()

    def timing(function: Callable[..., Any], name_of: Callable[..., str]) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            running.append(name_of(*arguments))
            start = time.process_time()
            try:
                return function(*arguments)
            finally:
                seconds[running.pop()] += time.process_time() - start

        return timed

    with (
        mock.patch.object(MemoryRunner, "run", timing(MemoryRunner.run, lambda _, stage, state: stage.name)),
        mock.patch.object(InferenceSession, "run", timing(InferenceSession.run, lambda *_: f"{running[-1]} inference")),
        mock.patch.object(api, "publish", timing(api.publish, lambda _: "publish")),
    ):
        record: Record = timing(ours.quantize, lambda *_: "run")(settings, output_dir)
    return record | {"cpu_seconds": seconds}
