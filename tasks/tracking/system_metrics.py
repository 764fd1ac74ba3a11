"""MLflow's system metrics of a run: processor, memory, disk, network and GPU."""

import itertools
import time
from collections.abc import Iterator
from contextlib import contextmanager

from mlflow.entities import Metric
from mlflow.environment_variables import MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING as ENABLED

from quantmill.tasks.cache.leases import repeating
from quantmill.tasks.faults import private_api
from quantmill.tasks.tracking.tracker import Tracker


@contextmanager
def logging_system_metrics(tracker: Tracker) -> Iterator[None]:
    """MLflow's own loop would log nothing for a run of under ten seconds, and end for good at the first outage."""
    if ENABLED.is_set() and not ENABLED.get():
        yield
        return
    with private_api("mlflow", "measure the system"):
        from mlflow.system_metrics.system_metrics_monitor import SystemMetricsMonitor

        system = SystemMetricsMonitor(tracker.run_id, tracking_uri=tracker.client.tracking_uri)
        monitors, seconds, steps = system.monitors, system.sampling_interval, itertools.count()

    def sample() -> dict[str, float]:
        values: dict[str, float] = {}
        for monitor in monitors:
            monitor.collect_metrics()
            values |= {f"system/{name}": value for name, value in monitor.aggregate_metrics().items()}
            monitor.clear_metrics()
        return values

    def send() -> None:  # Past the spool, which belongs to the run's own thread.
        now, step = int(time.time() * 1000), next(steps)
        tracker.client.log_batch(tracker.run_id, [Metric(*item, now, step) for item in sample().items()])

    sample()  # The processor's load is measured from one sample to the next.
    try:
        with repeating(send, seconds):
            yield
    finally:
        tracker.log_metrics(sample(), next(steps))
