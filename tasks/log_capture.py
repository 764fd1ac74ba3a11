"""Captures quantmill's log records."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def capturing_log(hear: Callable[[logging.LogRecord], None], level: int) -> Iterator[None]:
    class Listener(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            hear(record)

    logger, listener = logging.getLogger("quantmill"), Listener(level)
    before = logger.level
    logger.setLevel(min(level, logger.getEffectiveLevel()))
    logger.addHandler(listener)
    try:
        yield
    finally:
        logger.removeHandler(listener)
        logger.setLevel(before)
