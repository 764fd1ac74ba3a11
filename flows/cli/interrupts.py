"""Ctrl-C and SIGTERM: an immediate exit while there is nothing to clean up, and KeyboardInterrupt while there is.

A KeyboardInterrupt inside an import can be swallowed, turn into an ImportError, or abort a compiled module.
"""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from types import FrameType

INTERRUPTED = "Interrupted. Finished stages are kept, and the same command goes on from them."


def exiting_on_interrupt(until_exit: bool) -> AbstractContextManager[None]:
    """`until_exit` also covers the interpreter's shutdown, where Prefect's exit hooks would print tracebacks."""
    return _handling(_exit, restore=not until_exit)


def raising_on_interrupt() -> AbstractContextManager[None]:
    return _handling(signal.default_int_handler, restore=True)


@contextmanager
def _handling(handler: Callable[[int, FrameType | None], object], restore: bool) -> Iterator[None]:
    # A shell starts background jobs with SIGINT ignored, and that must hold.
    numbers = [signal.SIGTERM, *([] if signal.getsignal(signal.SIGINT) is signal.SIG_IGN else [signal.SIGINT])]
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number in numbers if restore else ():
            signal.signal(number, before[number])


def _exit(number: int, frame: FrameType | None) -> None:
    """An embedded Prefect server stops by itself once this process is gone."""
    with suppress(OSError):
        os.write(2, f"error: {INTERRUPTED}\n".encode())
    os._exit(1)
