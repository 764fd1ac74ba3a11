"""Keeps the garbage collector from scanning the million objects of torch, Prefect and MLflow."""

import functools
import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing() -> Iterator[None]:
    """A quarter of the time of these imports would be spent collecting."""
    gc.disable()
    try:
        yield
    finally:
        exempt_imports()
        gc.enable()


@functools.cache
def exempt_imports() -> None:
    """Only once, and before the first run: what a run makes must stay collectable."""
    gc.freeze()
