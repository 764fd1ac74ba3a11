"""What must hold on a host with a GPU, tested without one."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

import quantmill
from quantmill.executor.float32 import full_float32
from tests.support.models import images, residual_cnn

SWITCHES = torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn


@pytest.fixture
def old_driver(monkeypatch):
    """Torch counts the GPU, and fails once it starts CUDA."""

    def start(*arguments):
        raise RuntimeError("The driver is too old.")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for module in torch.cuda, torch.cuda.random:
        monkeypatch.setattr(module, "_lazy_init", start)
    monkeypatch.setattr(torch.cuda, "manual_seed_all", start)  # It would reseed the caller's GPUs.


@pytest.fixture
def tf32():
    with full_float32():
        torch.set_float32_matmul_precision("high")
        torch.backends.cudnn.allow_tf32 = True
        yield


@pytest.mark.parametrize("settings", [dict(train="lsq", train__steps=3), dict(refine="reconstruction")])
def test_a_run_on_the_cpu_never_starts_cuda(old_driver, tmp_path, settings):
    before = torch.get_rng_state()
    result = quantmill.quantize(residual_cnn(), images(), device="cpu", output_dir=tmp_path, **settings)
    assert result.metrics["sqnr_db"] > 25 and not any("driver" in note for note in result.notes)
    assert torch.equal(torch.get_rng_state(), before)


def test_cuda_is_refused_where_the_driver_cannot_run_it(old_driver, tmp_path):
    with pytest.raises(quantmill.InputError, match="0 CUDA devices"):
        quantmill.quantize(residual_cnn(), images(), device="cuda", output_dir=tmp_path)


def test_no_layer_is_simulated_in_tf32(tf32, tmp_path):
    seen = set()

    class Recorder(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.conv2d:
                seen.update(switch.fp32_precision for switch in SWITCHES)
            return function(*args, **kwargs or {})

    with Recorder():
        quantmill.quantize(residual_cnn(), images(), target="qnn", precision="w8a16", output_dir=tmp_path)
    assert seen == {"ieee"}
    assert torch.backends.cuda.matmul.allow_tf32 and torch.backends.cudnn.allow_tf32


def test_tf32_is_restored_after_an_error_and_for_a_caller_of_the_newer_switches(tf32):
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    with pytest.raises(KeyError), full_float32():
        assert {switch.fp32_precision for switch in SWITCHES} == {"ieee"}
        assert not torch.backends.cuda.matmul.allow_tf32
        raise KeyError
    assert [switch.fp32_precision for switch in SWITCHES] == ["tf32", "ieee", "tf32"]
