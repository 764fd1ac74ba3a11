"""Small models written as text, and the checks that every prepared model must pass."""

from collections import Counter

import numpy as np
import onnx
from onnx import numpy_helper

from quantmill import ort_session
from quantmill.graph import load_model, open_model, save_onnx
from quantmill.graph.nodes import all_values


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def ints(*values):
    return np.array(values, np.int64)


def build(text, opset=17, functions="", **weights):
    imports = f'"" : {opset}, "com.microsoft" : 1, "local" : 1'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> {text} {functions}")
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items())
    return model


def run(model, feed):
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return ort_session.open_session(source, ort_session.session_options(optimize=False, threads=1)).run(None, feed)


def run_graph(model, feed, folder):
    save_onnx(model, folder / "run.onnx")
    return run(folder / "run.onnx", feed)


def prepare(model, feed, folder, *, notes=0, tolerance=1e-4):
    """Load the model, and hold the result to the guarantees of a PreparedModel."""
    source = open_model(model, workspace=folder)
    prepared = load_model(source, feed)
    assert len(prepared.notes) == notes, prepared.notes
    assert_well_formed(prepared.ir)
    for expected, found in zip(run(source.path, feed), run_graph(prepared.ir, feed, folder), strict=True):
        assert found.dtype == expected.dtype
        np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance * np.abs(expected).max())
    assert open_model(folder / "run.onnx", workspace=folder).interface == source.interface
    return prepared.ir


def assert_well_formed(model):
    for items in (list(all_values(model)), list(model.graph.all_nodes())):
        names = [item.name for item in items]
        assert all(names)
        assert len(set(names)) == len(names)
    assert all(value.dtype is not None for value in all_values(model) if value.uses())
    assert not model.functions
    assert "Constant" not in op_counts(model)
    assert not any(body.initializers for body in model.graph.subgraphs())
    assert not any(value.is_initializer() for value in model.graph.inputs)
    assert all(value.uses() for value in model.graph.initializers.values())


def op_counts(model):
    return Counter(node.op_type for node in model.graph.all_nodes())


def op_types(model):
    return [node.op_type for node in model.graph.all_nodes()]
