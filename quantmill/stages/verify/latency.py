"""The time of one sample through the float file and through the quantized one."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from quantmill.data import Samples
from quantmill.findings import Findings
from quantmill.graph import SourceModel
from quantmill.ort_session import session_options
from quantmill.settings import Target
from quantmill.stages.verify import kernels, openvino
from quantmill.stages.verify.multiply_adds import has_multiply_adds
from quantmill.stages.verify.runtimes import is_served_here, open_runner, runtime_version
from quantmill.stages.verify.stopwatch import MIN_REAL_SPEEDUP, Timing, time_pair

_PROFILED_ROUNDS = 3
_NAMED = 4


def measure_latency(source: SourceModel, exported: Path, samples: Samples, threads: int, target: Target) -> Findings:
    """Return nothing where the target's runtime is not at hand."""
    if runtime_version(target) is None:
        return Findings()
    feed = next(samples.take([0]).batches()).inputs
    calls = (partial(open_runner(target, path, threads), feed) for path in (source.path, exported))
    timing = time_pair(list(calls), threads, on_cpu=target.runtime != "tensorrt")
    return timing_findings(timing, target, partial(costliest_ops, target, exported, feed, threads))


def timing_findings(timing: Timing, target: Target, costliest: Callable[[], str]) -> Findings:
    float_ms, quantized_ms = timing.medians_ms
    findings = Findings({"float_latency_ms": float_ms, "latency_ms": quantized_ms, "speedup": timing.speedup})
    findings.details["latency"] = {
        "quartiles_ms": np.percentile(timing.rounds_ms, [25, 75], axis=0).T.tolist(),
        "rounds": len(timing.rounds_ms),
        "runtime": runtime_version(target),
        "is_cpu_time": timing.is_cpu_time,
        "interval": timing.interval and list(timing.interval),
        "doubt": timing.doubt,
    }
    if timing.doubt:
        single = " With verify.threads=1, other work matters less." * (
            not timing.is_cpu_time and target.runtime != "tensorrt"
        )
        findings.warnings.append(
            f"The latency cannot be trusted, as {timing.doubt}: the file may be faster or slower than the measured "
            f"{timing.speedup:.2f}x of float's speed. Run again on an idle machine.{single}"
        )
    low, high = timing.interval or (0, math.inf)
    if high < 1 or (low < MIN_REAL_SPEEDUP and not timing.doubt):
        how = "slower" if high < 1 else "not measurably faster"
        findings.warnings.append(
            f"The quantized model is {how} than float on this machine ({timing.speedup:.2f}x its speed). "
            + _remedy(target, costliest)
        )
    return findings


def _remedy(target: Target, costliest: Callable[[], str]) -> str:
    if not target.integer_kernels:
        return f"target={target.name} is only simulated here, so time the file on its own hardware."
    if not is_served_here(target):
        return f"That may not hold on the hardware of target={target.name}, so time the file there."
    return f"{costliest()}Keep the float model if speed is what you need."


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
