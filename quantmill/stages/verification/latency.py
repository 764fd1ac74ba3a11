"""The time of one sample through the float file and through the quantized one."""

import time
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from quantmill.data import Samples
from quantmill.graph import SourceModel
from quantmill.runtime import session_options
from quantmill.settings import Target
from quantmill.stages.findings import Findings
from quantmill.stages.verification import kernels, openvino
from quantmill.stages.verification.multiply_adds import has_multiply_adds
from quantmill.stages.verification.runtimes import is_served_here, open_runner, runtime_version

_WARM_UP_ROUNDS = 2
_LEAST_ROUNDS = 5
_MOST_ROUNDS = 500
_SECONDS = 2.0
_TOO_QUICK_TO_TELL_MS = 0.2  # Below this, the call itself is most of the time.
_PROFILED_ROUNDS = 3
_NAMED = 4


def measure_latency(source: SourceModel, exported: Path, samples: Samples, threads: int, target: Target) -> Findings:
    """Return nothing where the target's runtime is not at hand."""
    if runtime_version(target) is None:
        return Findings()
    feed = next(samples.take([0]).batches()).inputs
    rounds = _rounds_ms(target, [source.path, exported], feed, threads)
    float_ms, quantized_ms = np.median(rounds, axis=0).tolist()
    findings = Findings({"float_latency_ms": float_ms, "latency_ms": quantized_ms, "speedup": float_ms / quantized_ms})
    quartiles = np.percentile(rounds, [25, 75], axis=0).T.tolist()
    findings.details["latency"] = {"quartiles_ms": quartiles, "rounds": len(rounds), "runtime": runtime_version(target)}
    if target.integer_kernels and is_served_here(target) and quantized_ms >= float_ms > _TOO_QUICK_TO_TELL_MS:
        findings.warnings.append(
            "The quantized model is slower than float on this processor. "
            f"{costliest_ops(target, exported, feed, threads)}Keep the float model if speed is what you need."
        )
    return findings


def _rounds_ms(target: Target, models: list[Path], feed: Mapping[str, Any], threads: int) -> np.ndarray:
    """The models take turns, so that a change in the machine's load falls on all."""
    runners = [open_runner(target, path, threads) for path in models]

    def one_round() -> list[float]:
        seconds = []
        for run in runners:
            start = time.perf_counter()
            run(feed)
            seconds.append(time.perf_counter() - start)
        return seconds

    for _ in range(_WARM_UP_ROUNDS):
        one_round()
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + _SECONDS
    while len(rounds) < _LEAST_ROUNDS or (len(rounds) < _MOST_ROUNDS and time.perf_counter() < deadline):
        rounds.append(one_round())
    return 1000 * np.array(rounds)


def costliest_ops(target: Target, exported: Path, feed: Mapping[str, Any], threads: int) -> str:
    """Return a sentence on where the file's time goes."""
    if target.runtime == "tensorrt":
        return ""
    if target.runtime == "openvino":
        calls = openvino.profile(exported, feed, threads, _PROFILED_ROUNDS)
    else:
        calls = kernels.profile(exported, feed, session_options(threads=threads), _PROFILED_ROUNDS)
    seconds = defaultdict[str, float](float)
    for call in calls:
        is_float_layer = not call.is_integer and (call.multiply_adds or has_multiply_adds(call.op_type))
        seconds[f"float {call.op_type}" if is_float_layer else call.op_type] += call.seconds
    ranked = sorted(seconds, key=lambda name: -seconds[name])[:_NAMED]
    total = sum(seconds.values()) or 1
    return f"Its time goes to {', '.join(f'{name} ({seconds[name] / total:.0%})' for name in ranked)}. "
