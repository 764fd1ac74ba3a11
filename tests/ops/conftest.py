import pytest

from quantmill.ops.ort_fallback import OrtFallback


@pytest.fixture
def islands(monkeypatch):
    """The op type of each call that reached ONNX Runtime."""
    calls, run = [], OrtFallback.__call__

    def recording(island, inputs, bodies):
        calls.append(island._node.op_type)
        return run(island, inputs, bodies)

    monkeypatch.setattr(OrtFallback, "__call__", recording)
    return calls
