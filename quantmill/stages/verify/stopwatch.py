"""Times two models against each other, on a machine that may have other work."""

import hashlib
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

import numpy as np

Call = Callable[[], object]

MIN_REAL_SPEEDUP = 1.02  # Two sessions of one file can differ by about this much.
_SECONDS, _MIN_ROUNDS, _MAX_ROUNDS = 2.0, 5, 500  # Of one pass.
_MAX_PASSES = 3
_EARLY_SECONDS, _SETTLED_RATIO = 0.5, 1.05
_WARM_UP_ROUNDS = 2
_REWARM_BELOW_SECONDS = 0.05
_DRAWS = 1000
_MAX_INTERVAL_RATIO = 1.25
_PROBE_SECONDS, _MIN_CPU_SHARE = 0.1, 0.75


@dataclass(frozen=True)
class Timing:
    rounds_ms: np.ndarray  # A row for each round: the float model's time, and the quantized one's.
    is_cpu_time: bool = True
    was_busy: bool = False  # Wall time, taken while the cores were shared.

    @property
    def medians_ms(self) -> list[float]:
        return [float(median) for median in np.median(self.rounds_ms, axis=0)]

    @property
    def speedup(self) -> float:
        return self.medians_ms[0] / self.medians_ms[1]

    @cached_property
    def interval(self) -> tuple[float, float] | None:
        """The speedup's 95% interval, by paired bootstrap. Shared cores bias every round alike, so they give none."""
        if self.was_busy:
            return None
        medians = np.median(np.random.default_rng(0).choice(self.rounds_ms, (_DRAWS, len(self.rounds_ms))), axis=1)
        low, high = np.percentile(medians[:, 0] / medians[:, 1], [2.5, 97.5])
        return float(low), float(high)

    @property
    def is_settled(self) -> bool:
        """Whether more rounds would hardly change the speedup, or what is said of it."""
        low, high = self.interval or (0, math.inf)
        return high < _SETTLED_RATIO * low and (high < 1 or low > MIN_REAL_SPEEDUP)

    @property
    def doubt(self) -> str | None:
        """Why the speedup cannot be trusted, as a clause."""
        if self.interval is None:
            return "the machine had too few free cores while it was timed"
        low, high = self.interval
        return f"the timings scatter, from {low:.2f}x to {high:.2f}x" if high > _MAX_INTERVAL_RATIO * low else None


def time_pair(calls: Sequence[Call], threads: int, *, on_cpu: bool = True) -> Timing:
    """A single thread is timed by its CPU time, which leaves out the time that other processes hold its core.

    No statistic of wall time does that: a short call fits into a time slice where a longer one never does.
    """
    is_cpu_time = on_cpu and threads == 1 and _has_fine_thread_clock()
    clock = time.thread_time if is_cpu_time else time.perf_counter
    for _ in range(_WARM_UP_ROUNDS):
        seconds = sum(_turn(call, clock, rewarm=False) for call in calls)
    rewarm, cores = seconds < _REWARM_BELOW_SECONDS, threads if on_cpu else 1
    was_busy, rounds = not is_cpu_time and _lacks_cores(cores), list[list[float]]()
    for _ in range(_MAX_PASSES):
        start, may_stop_early = time.perf_counter(), is_cpu_time and not rounds
        for done in range(1, _MAX_ROUNDS + 1):
            # In turns, so that a change of clock speed or of the load on shared caches falls on both.
            rounds.append([_turn(call, clock, rewarm) for call in calls])
            seconds = time.perf_counter() - start if done >= _MIN_ROUNDS else 0
            if seconds > _SECONDS:
                break
            if may_stop_early and seconds > _EARLY_SECONDS:
                if (timing := Timing(1000 * np.array(rounds))).is_settled:
                    return timing
                may_stop_early = False
        was_busy = was_busy or (not is_cpu_time and _lacks_cores(cores))
        timing = Timing(1000 * np.array(rounds), is_cpu_time, was_busy)
        if timing.interval is None or not (timing.doubt or timing.interval[0] < MIN_REAL_SPEEDUP < timing.speedup):
            break
    return timing


def _turn(call: Call, clock: Callable[[], float], rewarm: bool) -> float:
    if rewarm:
        call()  # The other model has evicted this one's weights from the cache, as would not happen in service.
    start = clock()
    call()
    return clock() - start


def _has_fine_thread_clock() -> bool:
    """On Windows and in some sandboxes it advances only with the scheduler's tick, whatever resolution it states."""
    return len({time.thread_time_ns() for _ in range(1000)}) > 10


def _lacks_cores(threads: int) -> bool:
    """Keep that many threads busy for a moment, and see what share of the time they get."""
    block, deadline = bytes(1 << 20), time.perf_counter() + _PROBE_SECONDS

    def spin(_: int) -> float:
        start = time.thread_time()
        while time.perf_counter() < deadline:
            hashlib.sha256(block)  # It releases the GIL.
        return time.thread_time() - start

    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(spin, range(threads))) < _MIN_CPU_SHARE * threads * _PROBE_SECONDS
