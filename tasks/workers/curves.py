"""Carries a placed stage's metrics, as they are logged, through the shared store to the run that has MLflow."""

import json
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from uuid import UUID

from quantmill.storage import require_readable
from quantmill.tasks.cache.leases import repeating
from quantmill.tasks.cache.shared_store import SharedStore
from quantmill.tasks.tracking.mlflow_spool import Spool

_FORMAT = 1
_SECONDS_BETWEEN_WRITES = 2.0


class CurveWriter(Spool):
    """A worker's spool. It writes numbered chunks, so that the reader never lists the store."""

    def __init__(self, shared: SharedStore, run: str) -> None:
        super().__init__()
        self._shared, self._folder, self._chunks = shared, _folder(run), 0
        self._points: list[tuple[int, dict[str, str]]] = []
        self._writing = threading.Lock()

    def log_metrics(self, metrics: Mapping[str, float], step: int = 0) -> None:
        self._points.append((step, _as_text(metrics)))

    @contextmanager
    def streaming(self) -> Iterator[None]:
        try:
            with repeating(self._write, _SECONDS_BETWEEN_WRITES):
                yield
        except Exception:
            with suppress(Exception):
                self._write()
            raise
        with self._writing, suppress(Exception):
            self._shared.remove(self._folder)  # The stage's entry holds the whole curve.

    def _write(self) -> None:
        with self._writing:
            if points := self._points[:]:
                content = json.dumps({"format_version": _FORMAT, "points": points}).encode()
                self._shared.write(f"{self._folder}/{self._chunks}.json", content)
                del self._points[: len(points)]
                self._chunks += 1


class CurveReader:
    """Logs each point once, though a resumed stage repeats its history and its entry holds all again."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._logged: set[tuple[int, str, str]] = set()
        self._chunks: dict[str, int] = {}

    def log(self, metrics: Mapping[str, float], step: int) -> None:
        points = {(step, name, value) for name, value in _as_text(metrics).items()} - self._logged
        self._logged |= points
        self._spool.log_metrics({name: metrics[name] for _, name, _ in sorted(points)}, step)

    def read(self, shared: SharedStore, run: str) -> None:
        """Log what the flow run has written since the last call. A chunk that is half written waits for the next."""
        while True:
            name = f"{_folder(run)}/{self._chunks.setdefault(run, 0)}.json"
            try:
                chunk = json.loads(shared.read(name))
            except (FileNotFoundError, ValueError):
                break
            require_readable(name, chunk["format_version"], _FORMAT)
            for step, metrics in chunk["points"]:
                self.log({metric: float(value) for metric, value in metrics.items()}, step)
            self._chunks[run] += 1
        self._spool.changed()

    def finish(self, shared: SharedStore, run: str) -> None:
        with suppress(Exception):  # It must not replace the error that ended the run.
            self.read(shared, run)
            shared.remove(_folder(run))


def _folder(run: str) -> str:
    return f"workers/{UUID(run).hex}"


def _as_text(metrics: Mapping[str, float]) -> dict[str, str]:
    """JSON has no NaN, and no NaN equals another."""
    return {name: str(float(value)) for name, value in metrics.items()}
