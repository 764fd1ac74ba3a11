"""The time of one sample through the float file and through the quantized one."""

import statistics
import time
from pathlib import Path

from quantmill.data import Samples
from quantmill.graph import SourceModel
from quantmill.runtime import open_session, session_options
from quantmill.settings import Target
from quantmill.stages.findings import Findings

_WARM_UP_ROUNDS = 2
_LEAST_ROUNDS = 5
_MOST_ROUNDS = 500
_SECONDS = 2.0
_TOO_QUICK_TO_TELL_MS = 0.2  # Below this, the call itself is most of the time.


def measure_latency(source: SourceModel, exported: Path, samples: Samples, threads: int, target: Target) -> Findings:
    """The two take turns, so that a change in the machine's load falls on both. The figures are medians."""
    feed = next(samples.take([0]).batches()).inputs
    sessions = [open_session(path, session_options(threads=threads)) for path in (source.path, exported)]

    def one_round() -> list[float]:
        seconds = []
        for session in sessions:
            start = time.perf_counter()
            session.run(None, feed)
            seconds.append(time.perf_counter() - start)
        return seconds

    for _ in range(_WARM_UP_ROUNDS):
        one_round()
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + _SECONDS
    while len(rounds) < _LEAST_ROUNDS or (len(rounds) < _MOST_ROUNDS and time.perf_counter() < deadline):
        rounds.append(one_round())
    float_ms, quantized_ms = (1000 * statistics.median(side) for side in zip(*rounds, strict=True))
    findings = Findings({"float_latency_ms": float_ms, "latency_ms": quantized_ms, "speedup": float_ms / quantized_ms})
    if target.integer_kernels and quantized_ms > float_ms > _TOO_QUICK_TO_TELL_MS:
        findings.warnings.append(
            "The quantized model is slower than float on this processor: its integer kernels save less than the "
            "conversions around them cost. Keep the float model if speed is what you need."
        )
    return findings
