"""The rewrites for a target without float kernels, and fixed shapes."""

import numpy as np
import pytest

import quantmill
from quantmill import TorchExecutor
from quantmill.errors import InputError
from tests.support.attention import encoder, padded_tokens
from tests.support.models import Case, images, model_from, normal, residual_cnn, run, sqnr_db


def loaded(model, data):
    case = Case(model, data, "qnn")
    assert not case.model.notes
    assert sqnr_db(run(model, case.feed)[0], TorchExecutor(case.model).run(case.feed)["y"]) > 90
    return case.model.ir.graph


@pytest.mark.parametrize(
    ("steps", "op_types"),
    [
        ("h = Mul(x, half)  d = Mul(x, rsqrt2)  e = Erf(d)  m = Add(one, e)  y = Mul(h, m)", ["Gelu"]),
        (
            "p = Pow(x, three)  c = Mul(p, cubic)  s = Add(x, c)  i = Mul(s, slope)  t = Tanh(i)  m = Add(t, one)"
            "  h = Mul(m, half)  y = Mul(x, h)",
            ["Gelu"],
        ),
        ("d = Mul(x, half)  e = Erf(d)  m = Add(one, e)  y = Mul(x, m)", ["Mul", "Erf", "Add", "Mul"]),
        ("y = BatchNormalization(x, v, v, v, v)", ["Mul", "Add"]),
    ],
)
def test_only_what_computes_a_gelu_becomes_one_and_a_batch_norm_is_split(steps, op_types):
    numbers = dict(half=0.5, rsqrt2=0.5**0.5, one=1, three=3, cubic=0.044715, slope=0.7978846, v=[1, 2, 3, 4])
    constants = {name: np.float32(number) for name, number in numbers.items() if name in steps}
    model = model_from(f"g (float[N,4] x) => (float[N,4] y) {{ {steps} }}", **constants)
    assert [node.op_type for node in loaded(model, normal(64, 4))] == op_types


@pytest.mark.parametrize("mask", ["product", "where"])
@pytest.mark.parametrize("heat", [1, 200])
def test_a_masks_floor_is_as_deep_as_the_scores_demand(mask, heat):
    model = encoder(mask)
    next(item for item in model.graph.initializer if item.name == "six").raw_data = np.float32(6 / heat).tobytes()
    graph = loaded(model, padded_tokens(64))
    lowest = min(value.const_value.numpy().min() for value in graph.initializers.values() if not value.shape)
    assert lowest == -100 if heat == 1 else -1e4 < lowest < -500


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"n": 1}, "no such free dimension. Did you mean N"),
        ({"y": [1, 5]}, "no such input"),
        ({"N": 0}, "Give a size above 0"),
        ({"x": [1, 3, 9, 9]}, "keep those that are fixed"),
        ({"N": 2, "x": [1, 3, 8, 8]}, "the sizes 2 and 1"),
    ],
)
def test_shapes_that_do_not_fit_the_model_are_refused(shapes, message):
    with pytest.raises(InputError, match=message):
        quantmill.prepare(residual_cnn(), images(), model__shapes=shapes)
