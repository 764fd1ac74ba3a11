"""Host locks: a GPU for each stage, and an idle machine for each latency measurement."""

import itertools
import logging
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

import torch
from filelock import FileLock, ReadWriteLock, Timeout

from quantmill.pipeline.inputs import choose_device
from quantmill.tasks.cache.store import waiting_for

logger = logging.getLogger("quantmill")


def device_name(setting: str) -> str:
    """Part of a stage's key, because devices differ in the last bits of what they compute."""
    return ", ".join(sorted({torch.cuda.get_device_name(index) for index in _gpus(setting)})) or "cpu"


@contextmanager
def claimed_device(setting: str, for_runtime: bool = False) -> Iterator[torch.device]:
    """The claimed GPU is also the current one. With `for_runtime`, one is claimed even if torch is to use the CPU."""
    if not (gpus := _gpus(setting) or (_gpus("auto") if for_runtime else [])):
        yield torch.device("cpu")
        return
    # By UUID, as an index means another card under another CUDA_VISIBLE_DEVICES.
    with first_free([f"gpu-{torch.cuda.get_device_properties(index).uuid}" for index in gpus]) as position:
        try:
            with torch.cuda.device(gpus[position]):
                yield torch.device("cuda", gpus[position]) if _gpus(setting) else torch.device("cpu")
        finally:
            torch.cuda.empty_cache()


@contextmanager
def first_free(names: Sequence[str]) -> Iterator[int]:
    """Hold one of the host's locks of these names, and yield its position."""
    with ExitStack() as stack:
        for attempt in itertools.count():
            position = attempt % len(names)
            with suppress(Timeout):
                stack.enter_context(FileLock(_host_lock(names[position]), blocking=False))
                break
            if attempt == len(names) - 1:
                logger.info("Waiting for a free GPU")
            time.sleep(0.2 if position == len(names) - 1 else 0)
        yield position


def computing(sweep: str | None) -> AbstractContextManager[object]:
    return ReadWriteLock(_host_lock(f"sweep-{sweep}")).read_lock() if sweep else nullcontext()


@contextmanager
def timing(sweep: str | None) -> Iterator[None]:
    """No other run on the host times a model meanwhile, and no other trial of the sweep computes."""
    with (
        ReadWriteLock(_host_lock(f"sweep-{sweep}")).write_lock() if sweep else nullcontext(),
        waiting_for(_host_lock("latency"), "another run to finish timing its model"),
    ):
        yield


def _gpus(setting: str) -> list[int]:
    device = choose_device(setting)
    if device.type != "cuda":
        return []
    return list(range(torch.cuda.device_count())) if device.index is None else [device.index]


def _host_lock(name: str) -> Path:
    """Each user has their own: a file in the shared folder is closed to all but its maker."""
    return Path(tempfile.gettempdir()) / f"quantmill-{getattr(os, 'getuid', str)()}-{name}.lock"
