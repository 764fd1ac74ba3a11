import pytest

from quantmill.ops.island import Island


@pytest.fixture
def islands(monkeypatch):
    """The op type of each call that reached ONNX Runtime."""
    calls, run = [], Island.__call__

    def recording(island, inputs, bodies):
        calls.append(island._node.op_type)
        return run(island, inputs, bodies)

    monkeypatch.setattr(Island, "__call__", recording)
    return calls
