"""The time of one sample through the float file and through the quantized one."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from quantmill.backends import Backend, backend_of
from quantmill.data import Samples
from quantmill.findings import Findings
from quantmill.graph import SourceModel
from quantmill.graph.io.reader import read_model
from quantmill.graph.passes.downcast import emulate_float16
from quantmill.memory import trim_heap
from quantmill.settings import Target
from quantmill.stages.dispatch.selection import UNFUSED_ADVICE, fused_weight_count
from quantmill.stages.verify.multiply_adds import has_multiply_adds
from quantmill.stages.verify.stopwatch import MIN_REAL_SPEEDUP, Timing, time_pair

_PROFILED_ROUNDS = 3
_NAMED = 4


def measure_latency(source: SourceModel, exported: Path, samples: Samples, threads: int, target: Target) -> Findings:
    """Return nothing where the target's runtime is not available, or only emulates its hardware."""
    backend = backend_of(target)
    if not backend.can_time():
        return Findings()
    feed = next(samples.take([0]).batches()).inputs
    run_exported = backend.open(exported, threads)  # First, since opening a single file takes several times its size.
    trim_heap()
    calls = [partial(run, feed) for run in (backend.open(source.loaded_from, threads), run_exported)]
    timing = time_pair(calls, threads, on_cpu=backend.timed_on_cpu)
    del calls, run_exported  # The advice opens a session of its own.
    return timing_findings(timing, backend, partial(speed_advice, backend, exported, feed, threads))


def timing_findings(timing: Timing, backend: Backend, advice: Callable[[], str]) -> Findings:
    float_ms, quantized_ms = timing.medians_ms
    findings = Findings({"float_latency_ms": float_ms, "latency_ms": quantized_ms, "speedup": timing.speedup})
    findings.details["latency"] = {
        "quartiles_ms": np.percentile(timing.rounds_ms, [25, 75], axis=0).T.tolist(),
        "rounds": len(timing.rounds_ms),
        "runtime": backend.version(),
        "is_cpu_time": timing.is_cpu_time,
        "interval": timing.interval and list(timing.interval),
        "doubt": timing.doubt,
    }
    if timing.doubt:
        single = " With verify.threads=1, other work matters less." * (not timing.is_cpu_time and backend.timed_on_cpu)
        findings.warnings.append(
            f"The latency cannot be trusted, as {timing.doubt}: the file may be faster or slower than the measured "
            f"{timing.speedup:.2f}x of float's speed. Run again on an idle machine.{single}"
        )
    low, high = timing.interval or (0, math.inf)
    if high < 1 or (low < MIN_REAL_SPEEDUP and not timing.doubt):
        how = "slower" if high < 1 else "not measurably faster"
        findings.warnings.append(
            f"The quantized model is {how} than float on this machine ({timing.speedup:.2f}x its speed). " + advice()
        )
    return findings


def speed_advice(backend: Backend, exported: Path, feed: Mapping[str, Any], threads: int) -> str:
    """Say why the file is not faster, and what to do."""
    model = read_model(exported)
    if backend.timed_on_cpu and emulate_float16(model, rounds=False):
        return "Most CPUs have no float16 kernels. It pays on a GPU, so time the file there."
    if any(map(fused_weight_count, model.graph.all_nodes())):
        return f"Its fused com.microsoft ops run in float. {UNFUSED_ADVICE}"
    if not backend.target.integer_kernels:
        return f"target={backend.target.name} is only simulated here, so time the file on its own hardware."
    if not backend.is_served_here():
        return f"That may not hold on the hardware of target={backend.target.name}, so time the file there."
    seconds = defaultdict[str, float](float)
    for call in backend.profile(exported, feed, threads, _PROFILED_ROUNDS):
        is_float_layer = not call.is_integer and (call.multiply_adds or has_multiply_adds(call.op_type))
        seconds[f"float {call.op_type}" if is_float_layer else call.op_type] += call.seconds
    ranked, total = sorted(seconds, key=lambda name: -seconds[name])[:_NAMED], sum(seconds.values()) or 1
    costliest = f"Its time goes to {', '.join(f'{name} ({seconds[name] / total:.0%})' for name in ranked)}. "
    return f"{costliest if ranked else ''}Keep the float model if speed is what you need."
