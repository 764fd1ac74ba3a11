"""Returns memory that is no longer used to the system."""

import ctypes
import gc
import sys


def release_memory() -> None:
    """Graphs are cyclic, so a dropped one holds its weights until it is collected."""
    gc.collect()
    trim_heap()


def trim_heap() -> None:
    """glibc keeps the pages of freed blocks under 32 MB, which most weights and activations are."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
