"""A run whose report has something to find, and names that a page or a shell could take for code."""

from unittest import mock

import numpy as np
import onnx

import quantmill
from quantmill.pipeline import publish
from tests.support.models import model_from, normal, run, weight

SCRIPT = "<script>alert(1)</script>"
CULPRIT = f"""{SCRIPT} it's "a[0]", ${{HOME}} \\"""
TENSOR = "</script><img src=x onerror=alert(2)>"


def with_an_outlier():
    """One channel into the third layer is 60 times the rest, and counts no more than they do."""
    text = """g (float[N,16] x) => (float[N,6] y) {
        a = MatMul(x, w0)  b = MatMul(a, w1)  t = Tanh(b)  wide = Mul(t, sizes)  c = MatMul(wide, w2)  y = MatMul(c, w3)
    }"""
    sizes = np.float32([60] + [1] * 15)
    kernels = {f"w{index}": weight(16, 16, seed=index) for index in range(3)} | {"w3": weight(16, 6)}
    model = model_from(text, sizes=sizes, **kernels | {"w2": kernels["w2"] / sizes[:, None]})
    first, *_, widening, third, _ = model.graph.node
    first.name, third.name = SCRIPT, CULPRIT
    widening.output[0] = third.input[0] = TENSOR
    return model


def save_inputs(folder):
    model, rows = with_an_outlier(), normal(400, 16)
    onnx.save(model, folder / "model.onnx")
    np.savez(folder / "data.npz", x=normal(96, 16))
    np.savez(folder / "eval.npz", x=rows, labels=run(model, {"x": rows})[0].argmax(1))
    return {name: folder / file for name, file in dict(model="model.onnx", data="data.npz", eval="eval.npz").items()}


def reported(**arguments):
    """Quantize, and return what the report was made from."""
    with mock.patch.object(publish, "render", wraps=publish.render) as render:
        quantmill.quantize(**{"refine": "none", "calibration": "minmax", "search__floor_db": None} | arguments)
    return render.call_args.args[0]
