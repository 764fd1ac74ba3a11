"""Which GPU a stage gets, with torch's view of two GPUs faked."""

import contextlib
import uuid
from types import SimpleNamespace

import torch

from quantmill.tasks.workers.devices import claimed_device


def test_a_runtime_gets_a_free_gpu_as_the_current_one_even_where_torch_uses_the_cpu(monkeypatch):
    current, host = [], uuid.uuid4()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(uuid=f"{host}-{index}"))
    monkeypatch.setattr(torch.cuda, "device", lambda index: contextlib.nullcontext(current.append(index)))
    with claimed_device("auto") as first, claimed_device("cpu", for_runtime=True) as second, claimed_device("cpu"):
        assert (str(first), str(second), current) == ("cuda:0", "cpu", [0, 1])
