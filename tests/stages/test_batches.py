"""Batches whose results fit in memory."""

import numpy as np
import pytest

from quantmill.stages import batches
from tests.support.models import Case, model_from, normal


@pytest.mark.parametrize(("limit", "size"), [(1, 1), (3 * 10 * 50, 3), (1 << 23, 8)])
def test_a_language_models_batches_shrink_to_fit_their_logits(monkeypatch, limit, size):
    monkeypatch.setattr(batches, "_MAX_LOGITS", limit)
    text = "g (int64[N,T] input_ids) => (float[N,T,50] logits) { x = Gather(table, input_ids)  logits = MatMul(x, w) }"
    ids = np.random.default_rng(0).integers(50, size=(32, 10))
    case = Case(model_from(text, table=normal(50, 8), w=normal(8, 50)), {"input_ids": ids})
    bounded = batches.with_bounded_logits(case.data.calibration, case.model)
    assert (bounded.batch_size, len(bounded)) == (size, len(case.data.calibration))
