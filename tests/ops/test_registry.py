import importlib
import os
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import onnx_ir as ir
import pytest
import torch

import quantmill
from quantmill import ops
from quantmill.ops import Role, registry
from tests.graph.models import build, normal, run

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_op.py"
X = normal(32, 16)


@pytest.fixture(autouse=True)
def _own_ops_are_forgotten():
    with mock.patch.dict(registry.OPS):
        yield


def mlp(activation):
    text = f"g (float[N,16] x) => (float[N,16] y) {{ [first] h = MatMul(x, w) a = {activation} y = MatMul(a, v) }}"
    return build(text, w=normal(16, 16) / 4, v=normal(16, 16, seed=1), b=normal(16, 16, seed=2))


def gradient_of_first_scale(plan):
    config = plan.operations["first"].inputs[1]
    scale = config.scale.requires_grad_()
    y = quantmill.TorchExecutor(plan).run({"x": X})["y"]
    return torch.autograd.grad(y.sum(), scale)[0] if y.requires_grad else None


@pytest.mark.parametrize("metric", ["sqeuclidean", "euclidean"])
def test_the_example_op_equals_the_runtimes_and_passes_the_gradient_that_the_fallback_stops(metric, fallbacks):
    model = mlp(f'com.microsoft.CDist<metric="{metric}">(h, b)')
    plan = quantmill.prepare(model, X, calibration="minmax", refine="none")
    assert gradient_of_first_scale(plan) is None
    assert set(fallbacks) == {"CDist"}

    runpy.run_path(EXAMPLE)
    fallbacks.clear()
    assert gradient_of_first_scale(plan).all()
    y = quantmill.TorchExecutor(plan).run({"x": X}, quantized=False)["y"]
    np.testing.assert_allclose(y, run(model, {"x": X})[0], rtol=1e-3, atol=1e-3)
    assert not fallbacks


def test_an_op_is_keyed_by_its_domain_and_that_domains_opset():
    quantmill.register_op("Gelu", domain="com.microsoft", since=2)(lambda x: -x)
    own, standard = (ir.node("Gelu", [ir.val("x")], domain=domain) for domain in ("com.microsoft", ""))
    opsets, ones = {"": 20, "com.microsoft": 2}, torch.ones(2)
    assert ops.kernel_for(own, opsets)([ones], {})[0].tolist() == [-1, -1]
    assert ops.kernel_for(standard, opsets)([ones], {})[0].equal(torch.nn.functional.gelu(ones))
    assert not ops.is_native(own, opsets | {"com.microsoft": 1})


def test_roles_that_are_not_given_are_still_inferred():
    node = ir.node("Attention", [ir.val(name) for name in "xwbm"], domain="com.microsoft")
    quantmill.register_op("Attention", "data", "weight", "bias", domain="com.microsoft")(lambda *inputs: inputs[0])
    assert ops.roles_of(node) == (Role.DATA, Role.WEIGHT, Role.BIAS, Role.MASK)


@pytest.mark.parametrize("domain", ["", "ai.onnx"])
def test_a_built_in_op_cannot_be_replaced(domain):
    with pytest.raises(ValueError, match="Relu is built in"):
        quantmill.register_op("Relu", domain=domain)(lambda x: x)


def test_an_installed_op_is_imported_and_its_code_is_hashed(tmp_path, monkeypatch):
    (tmp_path / "my_ops-1.dist-info").mkdir()
    (tmp_path / "my_ops-1.dist-info" / "METADATA").write_text("Name: my_ops\nVersion: 1\n")
    (tmp_path / "my_ops-1.dist-info" / "entry_points.txt").write_text("[quantmill.ops]\ngelu = my_ops\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    digests = []
    for form in ("sqrt", "sqrt", "abs"):
        (tmp_path / "my_ops.py").write_text(EXAMPLE.read_text().replace("sqrt", form))
        os.utime(tmp_path / "my_ops.py", (0, 0))
        importlib.invalidate_caches()
        registry._import_installed_ops.cache_clear()
        digests += ops.plugin_digests()
        del sys.modules["my_ops"]
    assert digests[0] == digests[1] != digests[2]
    assert ("com.microsoft", "CDist") in registry.OPS


def test_the_documented_test_passes(monkeypatch):
    page = (EXAMPLE.parents[1] / "docs" / "extending" / "op.md").read_text(encoding="utf-8")
    function, test = re.findall(r"(?s)```python\n(.*?)```", page)
    assert function in EXAMPLE.read_text()
    monkeypatch.syspath_prepend(EXAMPLE.parent)
    exec(test, names := {})
    del sys.modules["own_op"]
    names["test_cdist"]()
