"""`Plan.to_module` in a loop of the user's own."""

import pytest
import torch
from torch import distributed

import quantmill
from tests.support.models import images, residual_cnn, run, sqnr_db

X = torch.from_numpy(images()["x"])
UNSEEN = images(32, seed=1)


@pytest.fixture(scope="module")
def prepared():
    settings = dict(target="academic", precision="w4a4", calibration="minmax", refine="none")
    return quantmill.prepare(residual_cnn(), images(), **settings)


def distil(module, groups, steps):
    teacher, optimizer = torch.from_numpy(run(residual_cnn(), images())[0]), torch.optim.Adam(groups)
    for _ in range(steps):
        optimizer.zero_grad()
        halves = [module(half) for half in X.chunk(2)]  # Two passes before one backward.
        torch.nn.functional.mse_loss(torch.cat(halves), teacher).backward()
        optimizer.step()


@pytest.mark.parametrize("method", ["lsq", "pact"])
def test_what_a_module_learns_reaches_the_exported_file(method, prepared, tmp_path):
    plan, expected = prepared.copy(), run(residual_cnn(), UNSEEN)[0]
    module, start = plan.to_module(method), quantmill.TorchExecutor(plan).run(UNSEEN)["y"]
    assert sqnr_db(start, module(**UNSEEN).detach()) > 60
    distil(module, module.parameter_groups(0.02, 0.02), 30)
    assert torch.equal(quantmill.TorchExecutor(plan).run(UNSEEN)["y"], start)
    assert module.finalize() is plan
    [served] = run(quantmill.export(plan, images(), output_dir=tmp_path).model_path, UNSEEN)
    assert sqnr_db(expected, served) > sqnr_db(expected, start) + 2
    assert sqnr_db(module(**UNSEEN).detach(), served) > 40


def test_training_goes_on_after_finalize_and_a_state_dict_carries_it(prepared):
    plan = prepared.copy()
    module, other = plan.to_module(), plan.to_module()
    module.finalize()
    before = {name: tensor.clone() for name, tensor in plan.tuned.items()}
    distil(module, module.parameter_groups(), 2)
    assert all(torch.equal(plan.tuned[name], tensor) for name, tensor in before.items())
    assert not torch.equal(other(X), module(X))
    other.load_state_dict(module.state_dict())
    assert torch.equal(other(X), module(X))


def test_a_learning_rate_that_is_far_too_high_leaves_valid_scales(prepared):
    module = prepared.copy().to_module()
    distil(module, [{"params": module.parameters(), "lr": 1.0}], 2)
    assert all((root.scale > 0).all() for root in module.finalize().groups())


def test_an_export_before_finalize_warns(prepared, tmp_path):
    def warns():
        result = quantmill.export(plan, images(), verify="none", output_dir=tmp_path)
        return any("finalize()" in warning for warning in result.warnings)

    module = (plan := prepared.copy()).to_module()
    assert not warns()
    distil(module, module.parameter_groups(), 1)
    assert warns()
    module.finalize()
    assert not warns()


def test_a_diverged_parameter_is_named_after_its_op_and_never_reaches_the_plan(prepared):
    module = (plan := prepared.copy()).to_module()
    port = f"{next(iter(plan.operations))}:in1"
    module.get_parameter(f"quantizers.{port}.parameter").data.fill_(torch.nan)
    with pytest.raises(quantmill.InputError, match=f"diverged: quantizers.{port}.parameter"):
        module.finalize()
    assert quantmill.TorchExecutor(plan).run(UNSEEN)["y"].isfinite().all()


def test_it_trains_under_distributed_data_parallel(prepared):
    plain, wrapped = prepared.to_module(), prepared.to_module()
    distil(plain, plain.parameter_groups(), 3)
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        distil(torch.nn.parallel.DistributedDataParallel(wrapped), wrapped.parameter_groups(), 3)
    finally:
        distributed.destroy_process_group()
    torch.testing.assert_close(wrapped.state_dict(), plain.state_dict())


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="Needs a GPU")
def test_it_follows_to_the_gpu(prepared):
    module = prepared.copy().to_module().cuda()
    module(X.cuda()).sum().backward()
    assert all(root.scale.is_cpu for root in module.finalize().groups())


def test_wrong_arguments_are_named(prepared):
    with pytest.raises(TypeError, match="takes x, each once"):
        prepared.to_module()(X, X)
    with pytest.raises(quantmill.InputError, match="lsq"):
        prepared.to_module("adaround")
