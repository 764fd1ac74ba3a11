import numpy as np
import pytest

from tests.graph.models import build, normal, op_types, prepare

NUMBERS = dict(zero=0, two=2, three=3, six=6, sixth=1 / 6, deep=[[[6]]])
CLIPPED = "a = Add(x, three)  c = Clip(a, zero, six)"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (f"{CLIPPED}  y = Div(c, six)", ["HardSigmoid"]),
        (f"{CLIPPED}  m = Mul(x, c)  y = Div(m, six)", ["HardSigmoid", "Mul"]),
        (f"{CLIPPED}  m = Mul(c, x)  y = Mul(sixth, m)", ["HardSigmoid", "Mul"]),
        (f"{CLIPPED}  m = Mul(c, a)  y = Div(m, six)", ["Add", "Clip", "Mul", "Div"]),
        (f"{CLIPPED}  y = Div(c, two)", ["Add", "Clip", "Div"]),
        (f"{CLIPPED}  y = Div(c, deep)", ["Add", "Clip", "Div"]),
        ("a = Add(x, two)  c = Clip(a, zero, six)  y = Div(c, six)", ["Add", "Clip", "Div"]),
    ],
)
def test_only_a_true_hard_sigmoid_is_gathered(body, expected, tmp_path):
    constants = {name: np.float32(number) for name, number in NUMBERS.items()}
    model = build(f"g (float[N,8] x) => (float[] y) {{ {body} }}", **constants)
    assert op_types(prepare(model, {"x": 4 * normal(4, 8)}, tmp_path)) == expected
