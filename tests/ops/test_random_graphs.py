import numpy as np
import pytest

from tests.ops.random_graphs import random_model
from tests.ops.running import assert_same, run_in_runtime, run_in_torch


@pytest.mark.parametrize("seed", range(60))
def test_executor_equals_the_runtime(seed):
    model, make_feed = random_model(seed)
    for count in (1, 3):
        feed = make_feed(count)
        expected = run_in_runtime(model, feed)
        assert all(output.std() > 0 for output in expected)
        assert_same(run_in_torch(model, feed), expected, atol=5e-5)


def test_a_seed_fixes_the_model_and_its_samples():
    (first, first_feed), (second, second_feed) = random_model(7), random_model(7)
    assert first == second != random_model(8)[0]
    np.testing.assert_array_equal(first_feed(2)["input"], second_feed(2)["input"])
