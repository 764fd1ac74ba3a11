"""The tuned path: fused rounding, and a step that stays on its device."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from quantmill import TorchExecutor
from quantmill.numerics import Policy, compiled_kernel, fake_quantize, pact_fake_quantize
from quantmill.settings import TrainSettings
from quantmill.stages.training.whole_model import WholeModel
from tests.support.training import cnn, encoder, start_of

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no CUDA device.")
DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, NO_GPU])]
UNSIGNED = dict(bits=4, signed=False, symmetric=False)


def drawn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


KERNELS = {
    "whole": (fake_quantize, drawn(5, 6, 7, 9).to(memory_format=torch.channels_last), 0.21, 6.2, Policy(**UNSIGNED)),
    "rows": (fake_quantize, drawn(6, 5, 3, 3), drawn(6).abs() / 4, torch.zeros(6), Policy(bits=3, axis=0)),
    "columns": (fake_quantize, drawn(40, 19), drawn(19).abs() / 99, torch.full((19,), 9.0), Policy(axis=1)),
    "clip": (pact_fake_quantize, drawn(50, 37).bfloat16(), -0.7, 1.3, Policy(**UNSIGNED)),
}


def values_and_gradients(name, device):
    function, *operands, policy = KERNELS[name]
    leaves = [torch.as_tensor(operand).to(device, copy=True).requires_grad_() for operand in operands]
    result = function(*leaves, policy)
    gradients = torch.autograd.grad(result, leaves, drawn(*result.shape, seed=1).to(result))
    return [tensor.cpu() for tensor in (result.detach(), *gradients)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.slow
def test_fused_and_eager_give_equal_values_and_gradients(name, device, monkeypatch):
    eager, loops, compiled = values_and_gradients(name, "cpu"), [], compiled_kernel._compiled
    monkeypatch.setattr(compiled_kernel, "MIN_FUSED_ELEMENTS", 1)
    monkeypatch.setattr(compiled_kernel, "_compiled", lambda *key: loops.append(compiled(*key)) or loops[-1])
    fused = values_and_gradients(name, device)
    if loops == [None, None]:
        pytest.skip("There is no compiler.")
    assert len(loops) == 2 and all(loops)
    torch.testing.assert_close(fused[:2], eager[:2], rtol=0, atol=0)
    torch.testing.assert_close(fused[2:], eager[2:], rtol=1e-4, atol=1e-5)  # Sums, in another order.


def test_without_a_compiler_rounding_runs_op_by_op(monkeypatch):
    def no_compiler(*arguments, **options):
        raise RuntimeError("No working C++ compiler found")

    eager = values_and_gradients("whole", "cpu")
    monkeypatch.setattr(compiled_kernel, "MIN_FUSED_ELEMENTS", 1)
    monkeypatch.setattr(compiled_kernel, "_compiled", compiled_kernel._compiled.__wrapped__)
    monkeypatch.setattr(torch, "compile", no_compiler)
    torch.testing.assert_close(values_and_gradients("whole", "cpu"), eager, rtol=0, atol=0)


def test_rounding_saves_only_its_inputs():
    tensor, saved = drawn(64, 64).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda kept: saved.append(kept) or kept, lambda kept: kept):
        fake_quantize(tensor, torch.tensor(0.1), torch.tensor(0.0), Policy())
    assert [kept.data_ptr() for kept in saved if kept.numel() > 1] == [tensor.data_ptr()]


def test_bfloat16_is_rounded_in_float32():
    tensor, encoding = drawn(4096).bfloat16(), (torch.tensor(0.0123), torch.tensor(0.0), Policy())
    assert torch.equal(fake_quantize(tensor, *encoding), fake_quantize(tensor.float(), *encoding).bfloat16())


class HostTensors(TorchDispatchMode):
    """Lists the ops that make floats off the meta device. Reading a value from that device raises by itself."""

    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        result = op(*arguments, **keywords or {})
        made = [item for item in tree_leaves(result) if isinstance(item, torch.Tensor) and item.is_floating_point()]
        # Python's numbers pass as scalars, and lift_fresh is the augmentation's few draws on their way over.
        if any(not item.is_meta and item.ndim for item in made) and op is not torch.ops.aten.lift_fresh.default:
            self.ops.append(op)
        return result


def unit_on(device, case, **settings):
    return WholeModel(TorchExecutor(start_of(case), device), case.data.fit, None, TrainSettings(**settings), seed=0)


STEPS = [
    (lambda: cnn("onnxruntime", "w4a8"), dict(method="lsq", drop=0.5)),
    (cnn, dict(method="adaround", steps=2)),
    (encoder, dict(method="pact")),
]


@pytest.fixture
def adam_on_meta():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_fused_adam_.tensor_lr", lambda *tensors, **options: None, "Meta")
        yield


@pytest.mark.parametrize(("case", "settings"), STEPS)
def test_a_step_makes_no_tensor_on_another_device_and_reads_no_value_back(case, settings, adam_on_meta):
    unit = unit_on("meta", case(), **settings)
    with unit.installed() as optimizer:
        unit.step(optimizer, unit.read(0), 0, lr_factor=1.0)  # The float weights move over on first use.
        feed = unit.read(1)
        with HostTensors() as on_host:
            loss = unit.step(optimizer, feed, 1, lr_factor=1.0)
        assert loss.is_meta and on_host.ops == []
        with pytest.raises(RuntimeError, match="meta"):
            loss.item()


@pytest.mark.gpu
@NO_GPU
@pytest.mark.parametrize(("case", "settings"), STEPS)
def test_a_step_on_cuda_never_waits_for_the_device(case, settings):
    unit, device = unit_on("cuda", case(), **settings), torch.device("cuda")
    with unit.installed() as optimizer:
        unit.step(optimizer, unit.read(0), 0, lr_factor=1.0)
        feed = unit.read(1).pinned_for(device)
        torch.cuda.set_sync_debug_mode("error")
        try:
            loss = unit.step(optimizer, feed, 1, lr_factor=1.0)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert loss.is_cuda and loss.isfinite() and all(tensor.is_pinned() for tensor in feed.inputs.values())
