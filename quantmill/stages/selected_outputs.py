"""Alignment of outputs that follow a selection, such as NMS, in which two models may select different rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np

_MAX_MATCHED_ROWS = 2048  # Matching takes the cube of this.


def aligned(
    reference: Mapping[str, Any], result: Mapping[str, Any], outputs: Mapping[str, bool]
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Return both sides' `outputs` in equal shapes. What only one side has is compared with zeros.

    `outputs` says of each whether its length varies. The rows of such a list are matched one to one, since a single
    extra detection would shift all that follow it. Any other output is compared position by position.
    """
    expected, actual = {}, {}
    for name, is_list in outputs.items():
        first, second = _padded(np.atleast_1d(reference[name]), np.atleast_1d(result[name]))
        expected[name], actual[name] = first, _matched(first, second) if is_list else second
    return expected, actual


def _padded(first: np.ndarray, second: np.ndarray) -> list[np.ndarray]:
    if first.ndim != second.ndim:  # As after a Squeeze of a list with one row.
        first, second = first.ravel(), second.ravel()
    shape = np.maximum(first.shape, second.shape)
    return [np.pad(side, [(0, int(missing)) for missing in shape - side.shape]) for side in (first, second)]


def _matched(reference: np.ndarray, result: np.ndarray) -> np.ndarray:
    from scipy.optimize import linear_sum_assignment
    from scipy.spatial.distance import cdist

    rows = next((size for size in reference.shape if size != 1), 1)
    if not reference.size or rows > _MAX_MATCHED_ROWS:
        return result
    first, second = (np.nan_to_num(side.reshape(rows, -1), posinf=0, neginf=0) for side in (reference, result))
    order = linear_sum_assignment(cdist(first, second, "sqeuclidean"))[1]
    return result.reshape(rows, -1)[order].reshape(result.shape)
