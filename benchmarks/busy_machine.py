"""Time a model against one of half its depth while other processes take the cores. The true speedup is under 2."""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from benchmarks.result_files import RESULTS, conditions, save
from quantmill.ort_session import open_session, runner_of, session_options
from quantmill.stages.verify.stopwatch import Call, time_pair

_WIDTH, _DEPTHS, _ROWS = 256, (8, 4), (32, 400, 2000)


def layers(depth: int, rows: int, threads: int) -> Call:
    lines = " ".join(f"m{n} = MatMul(h{n}, w) h{n + 1} = Tanh(m{n})" for n in range(depth))
    graph = f"g (float[N,{_WIDTH}] h0) => (float[N,{_WIDTH}] h{depth}) {{ {lines} }}"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {graph}')
    draw = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(draw((_WIDTH, _WIDTH)) / 16, "w"))
    session = open_session(model.SerializeToString(), session_options(threads=threads))
    return partial(runner_of(session), {"h0": draw((rows, _WIDTH))})


def by_wall_time(calls: Sequence[Call]) -> float:
    """The baseline: the ratio of the medians of wall time, with the models taking turns."""
    times, deadline = [list[float]() for _ in calls], time.perf_counter() + 2
    while time.perf_counter() < deadline:
        for call, own in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            own.append(time.perf_counter() - start)
    return statistics.median(times[0]) / statistics.median(times[1])


@contextmanager
def load(processes: int) -> Iterator[None]:
    spinning = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(processes)]
    try:
        yield
    finally:
        for process in spinning:
            process.kill()
            process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=2 * len(os.sched_getaffinity(0)))
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--results", type=Path, default=RESULTS)
    options, lines = parser.parse_args(), []
    for threads, rows in ((threads, rows) for threads in (1, 2) for rows in _ROWS):
        calls = [layers(depth, rows, threads) for depth in _DEPTHS]
        idle = time_pair(calls, threads)
        with load(options.processes):
            plain = [by_wall_time(calls) for _ in range(options.repeats)]
            timings = [time_pair(calls, threads) for _ in range(options.repeats)]
        trusted = [timing.speedup for timing in timings if timing.doubt is None]
        lines.append(
            {"threads": threads, "ms": f"{idle.medians_ms[0]:.2g}", "idle": None if idle.doubt else idle.speedup}
            | {"wall": [min(plain), max(plain)], "trusted": [min(trusted), max(trusted)] if trusted else None}
            | {"untrusted": len(timings) - len(trusted), "timings": len(timings)}
        )
    save(options.results / "busy_machine.json", lines, conditions(settings=f"{options.processes} spinning processes"))


if __name__ == "__main__":
    main()
