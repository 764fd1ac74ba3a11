"""Out-of-memory errors, and the retry with half the batch size."""

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from quantmill.errors import InputError, is_out_of_memory
from quantmill.settings import Settings

_log = logging.getLogger("quantmill")


class OutOfMemoryError(Exception):
    """Its message is the name of the stage."""


@contextmanager
def watching_memory(stage: str, is_batched: bool = True) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if is_batched and (isinstance(error, torch.OutOfMemoryError) or is_out_of_memory(error)):
            raise OutOfMemoryError(stage) from error
        raise


def with_half_the_batch(settings: Settings, stage: str) -> Settings:
    """Return the settings to go on with. They are the ones to save, since the batch size shapes the result."""
    gc.collect()
    torch.cuda.empty_cache()
    name = "train" if stage == "train" and settings.train.batch_size > 1 else "data"
    section = getattr(settings, name)
    if section.batch_size == 1:
        raise InputError(
            f"The {stage} stage runs out of memory even on one sample at a time. Use smaller samples, or a device "
            "with more memory."
        )
    section = replace(section, batch_size=section.batch_size // 2)
    _log.warning("The %s stage ran out of memory. Going on with %s.batch_size=%d.", stage, name, section.batch_size)
    return replace(settings, **{name: section})
