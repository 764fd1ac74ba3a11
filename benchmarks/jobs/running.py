"""What ONNX Runtime makes of a file: its speed and its kernels."""

import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path

import onnx

from benchmarks.batches import calibration_feeds, load
from benchmarks.jobs.scoring import session
from benchmarks.processes import Record

_FEWEST_ROUNDS = 5


def latency(files: dict[str, str], sample: str, seconds: float) -> Record:
    """Give each file one thread and one sample in turn, so that a drift of the machine's speed hits all alike."""
    feed, runners = load(sample), {name: session(file, threads=1) for name, file in files.items()}
    times: dict[str, list[float]] = {name: [] for name in runners}
    for runner in runners.values():
        runner.run(None, feed)
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < _FEWEST_ROUNDS or time.perf_counter() < deadline:
        rounds += 1
        for name, runner in runners.items():
            runner.run(None, feed)  # Takes the caches back from the file before.
            start = time.perf_counter()
            runner.run(None, feed)
            times[name].append(time.perf_counter() - start)
    return {"rounds": rounds, "ms": {name: 1000 * statistics.median(values) for name, values in times.items()}}


def floor(model: str, samples: str, batch_size: int) -> Record:
    """Time what no calibration can avoid: reading the model and the samples, and one float pass."""
    start = time.perf_counter()
    runner = session(model)
    for feed in calibration_feeds(samples, batch_size):
        runner.run(None, feed)
    return {"seconds": time.perf_counter() - start}


def kernels(model: str) -> Record:
    with tempfile.TemporaryDirectory() as folder:
        optimized = Path(folder, "optimized.onnx")
        session(model, optimized=str(optimized))
        return {"ops": Counter(node.op_type for node in onnx.load(optimized).graph.node)}
