"""The seeded split into training (`fit`), validation (`select`) and test (`verify`) samples."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from quantmill.data.samples import Samples
from quantmill.data.source import Source
from quantmill.storage import json_digest

MIN_SPLIT = 8
_MAX_SELECT = 256
_MAX_VERIFY = 1024


@dataclass(frozen=True)
class Split:
    fit: Samples
    calibration: Samples  # The start of `fit`.
    select: Samples
    verify: Samples
    has_eval: bool  # Whether `verify` is the user's evaluation data, not a held-out part.
    description: str
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()  # What was taken from the files beside the model and the data.

    @property
    def digest(self) -> str:
        """A hash of every part that is drawn from `data`."""
        parts = [self.fit, self.calibration, self.select] + ([] if self.has_eval else [self.verify])
        return json_digest([part.digest for part in parts])

    @property
    def eval_digest(self) -> str | None:
        return self.verify.digest if self.has_eval else None

    def one_at_a_time(self) -> "Split":
        """Return the split in batches of one, whatever batch size a stage asks for later."""
        return self._changed(lambda part: replace(part, runs_in_batches=False))

    def with_batch_size(self, size: int) -> "Split":
        return self._changed(lambda part: part.with_batch_size(size))

    def with_mask(self, mask: tuple[str, int] | None) -> "Split":
        return self._changed(lambda part: replace(part, mask=mask))

    def with_probe(self, probe: Mapping[str, Any]) -> "Split":
        return self._changed(lambda part: replace(part, probe=probe))

    def _changed(self, change: Callable[[Samples], Samples]) -> "Split":
        fit, calibration, select, verify = map(change, (self.fit, self.calibration, self.select, self.verify))
        return replace(self, fit=fit, calibration=calibration, select=select, verify=verify)


def draw(source: Source, seed: int, hold_out: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the indices to fit, select and verify on. They overlap only in a set too small to divide."""
    group = 2 if source.paired else 1
    is_ranked = source.queries is not None and source.queries.max() + 1 >= MIN_SPLIT
    # A sentence pair stays together, as do a query's candidates.
    units = np.asarray(source.queries) if is_ranked else np.arange(len(source)) // group
    sizes = np.bincount(units)
    members, total = np.split(np.argsort(units, kind="stable"), np.cumsum(sizes)[:-1]), len(sizes)
    # Unlike Generator, RandomState promises the same stream in every version of numpy.
    order = np.random.RandomState(seed).permutation(total).astype(np.int64)
    if total < MIN_SPLIT:
        parts = order, order, order
    else:
        select_from = total - min(total // 8, _MAX_SELECT)
        verify_from = select_from - (min(total // 8, _MAX_VERIFY) if hold_out else 0)
        parts = order[:verify_from], order[select_from:], order[verify_from:select_from]
    fit, select, verify = (np.concatenate([order[:0], *(members[unit] for unit in part)]) for part in parts)
    return fit, select, verify
