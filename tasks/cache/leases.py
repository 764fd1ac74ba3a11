"""Leases with a heartbeat: locks between hosts, where no operating system frees those of a dead process."""

import contextvars
import logging
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from quantmill.errors import InputError

_BEATS_A_LEASE = 6

logger = logging.getLogger("quantmill")


def lease_seconds() -> float:
    """Return the heartbeat timeout."""
    given = os.environ.get("QUANTMILL_LEASE_SECONDS") or "60"
    if not given.isdecimal() or not int(given):
        raise InputError(f"QUANTMILL_LEASE_SECONDS is '{given}'. Give a whole number above 0.")
    return int(given)


@contextmanager
def repeating(action: Callable[[], object], seconds: float) -> Iterator[None]:
    """Call `action` from a thread. One that fails is simply called again."""
    done = threading.Event()

    def repeat() -> None:
        while not done.wait(seconds):
            with suppress(Exception):
                action()

    thread = threading.Thread(target=contextvars.copy_context().run, args=[repeat], daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join(seconds)


class Lease:
    """A file that its holder rewrites as a heartbeat. Others time it by their own clocks, which need not agree."""

    def __init__(self, filesystem: Any, path: str) -> None:
        self._filesystem, self._path = filesystem, path
        self._seen: bytes | None = None
        self._changed_at = time.monotonic()

    @contextmanager
    def held(self, what: str) -> Iterator[None]:
        waiting = False
        while not self._take():
            if not waiting:
                logger.info("Waiting for %s", what)
            waiting = True
            if self.has_timed_out(lease_seconds()):
                self._remove()
            time.sleep(0.5)
        try:
            with repeating(lambda: self._write("wb"), lease_seconds() / _BEATS_A_LEASE):
                yield
        finally:
            with suppress(Exception):  # It will lapse.
                self._remove()

    def has_timed_out(self, seconds_to_appear: float) -> bool:
        """Return whether the heartbeat has timed out, over the calls so far."""
        with suppress(FileNotFoundError):
            if (found := self._filesystem.cat_file(self._path)) != self._seen:
                self._seen, self._changed_at = found, time.monotonic()
        return time.monotonic() - self._changed_at > (seconds_to_appear if self._seen is None else lease_seconds())

    def _take(self) -> bool:
        try:
            self._write("xb")
        except OSError as error:
            # Not every S3 server words its refusal so that it is recognised as FileExistsError.
            if isinstance(error, FileExistsError) or "PreconditionFailed" in str(error.__cause__):
                return False
            raise
        return True

    def _write(self, mode: str) -> None:
        with self._filesystem.open(self._path, mode) as file:
            file.write(uuid.uuid4().hex.encode())

    def _remove(self) -> None:
        with suppress(FileNotFoundError):
            self._filesystem.rm_file(self._path)
