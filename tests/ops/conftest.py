import pytest

from quantmill.ops.ort_fallback import OrtFallback


@pytest.fixture
def fallbacks(monkeypatch):
    """The op type of each call that reached ONNX Runtime."""
    calls, run = [], OrtFallback.__call__

    def recording(fallback, inputs, subgraphs):
        calls.append(fallback._node.op_type)
        return run(fallback, inputs, subgraphs)

    monkeypatch.setattr(OrtFallback, "__call__", recording)
    return calls
