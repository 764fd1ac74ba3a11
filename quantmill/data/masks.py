"""Finds the attention mask by its effect, not by its name."""

from collections.abc import Mapping

import numpy as np

from quantmill.data.samples import Samples, first
from quantmill.errors import InputError
from quantmill.ort_session import Runner

_SAMPLES_SEARCHED = 32
_FLOAT_NOISE = 1e-4


def find_mask(run: Runner, samples: Samples) -> tuple[str, int] | None:
    """Return the mask's name and its value at unmasked positions, if the samples have masked padding."""
    if len(samples.interface.inputs) < 2:
        return None
    tried = set()
    for batch in first(samples, _SAMPLES_SEARCHED).batches():
        for name, values in batch.inputs.items():
            if name in tried or values.ndim != 2 or values.dtype == object or np.unique(values).tolist() != [0, 1]:
                continue
            tried.add(name)
            for shown in (1, 0):
                if (values == shown).any(1).all() and _masks(run, batch.inputs, name, values == shown):
                    return name, shown
    return None


def _masks(run: Runner, feed: Mapping[str, np.ndarray], mask: str, visible: np.ndarray) -> bool:
    """Whether other content at the masked positions leaves the outputs as they were everywhere else."""
    altered = {name: values.copy() for name, values in feed.items()}
    for name, values in altered.items():
        if name != mask and values.shape[:2] == visible.shape:
            values[~visible] = values[visible][np.arange(np.count_nonzero(~visible)) % np.count_nonzero(visible)]
    if all(np.array_equal(altered[name], values) for name, values in feed.items()):
        return False
    before = run(feed)
    try:
        after = run(altered)
    except InputError:  # The model does read those positions, and no sample is to blame.
        return False
    return all(_same_where(visible, before[name], after[name]) for name in before)


def _same_where(visible: np.ndarray, before: np.ndarray, after: np.ndarray) -> bool:
    if not isinstance(before, np.ndarray) or before.shape != after.shape or before.dtype == object:
        return False
    if before.shape[:2] == visible.shape:
        before, after = before[visible], after[visible]
    return np.allclose(before, after, rtol=_FLOAT_NOISE, atol=_FLOAT_NOISE * before.std(), equal_nan=True)
