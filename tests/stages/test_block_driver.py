from collections import defaultdict

import numpy as np
import pytest
import torch

import quantmill
from quantmill import TorchExecutor
from quantmill.data import Samples
from quantmill.quantization import Plan
from quantmill.stages.blocks import driver, walk
from quantmill.stages.calibration import Statistics, collect_statistics
from quantmill.stages.calibration import statistics as statistics_module
from quantmill.stages.calibration.hessians import key_of
from quantmill.stages.refine.layers import layers_of
from quantmill.stages.sqnr import Evaluator
from tests.ops.random_graphs import random_model
from tests.support.models import Case, images, model_from, normal, residual_cnn, weight


@pytest.fixture
def small_blocks(monkeypatch):
    """Every weight ends a block, and what blocks hand on goes to disk."""
    monkeypatch.setattr(driver, "BLOCK_BYTES", 1)
    monkeypatch.setattr(driver, "_CACHE_BYTES", 0)


def walked(plan, samples, names, **options):
    seen = defaultdict(list)

    def keep(name, tensor, batch):
        seen[name].append(tensor.clone())

    return seen, list(walk(plan, "cpu", samples.batches, names, keep, **options))


def chain(layers=4, width=16):
    text = " ".join(f"m{i} = MatMul(h{i}, w{i})  r{i} = Relu(m{i})  h{i + 1} = Add(r{i}, h{i})" for i in range(layers))
    header = f"g (float[N,{width}] h0) => (float[N,{width}] h{layers})"
    return model_from(f"{header} {{ {text} }}", **{f"w{i}": normal(width, width, seed=i) / 4 for i in range(layers)})


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_blocks_give_the_tensors_of_a_whole_run(small_blocks, seed, quantized):
    model, make_feed = random_model(seed)
    case = Case(model, make_feed(24))
    plan, samples = case.calibrated(), case.data.calibration.with_batch_size(4)
    names = [node.outputs[0].name for node in plan.model.ir.graph]
    seen, done = walked(plan, samples, names, quantized=quantized)
    assert sorted(name for block in done for name in block) == sorted(names)
    for index, batch in enumerate(samples.batches()):
        for name, expected in TorchExecutor(plan).run(batch.inputs, names, quantized=quantized).items():
            torch.testing.assert_close(seen[name][index], expected, rtol=1e-4, atol=1e-5, equal_nan=True)


def test_a_block_holds_no_more_weights_than_its_budget(monkeypatch):
    monkeypatch.setattr(driver, "BLOCK_BYTES", 2 * 16 * 16 * 4)
    case = Case(chain(6), {"h0": normal(24, 16)})
    _, done = walked(Plan(case.model, {}, {}), case.data.calibration, [f"m{i}" for i in range(6)])
    assert done == [{"m0", "m1"}, {"m2", "m3"}, {"m4", "m5"}]


def test_a_hook_sees_each_iteration_of_a_loop_in_a_later_block(small_blocks):
    text = """g (float[N,8] x) => (float[N,8] y) {
        a = MatMul(x, first)
        y = Loop(three, go, a) <body = b (int64 i, bool on, float[N,8] h) => (bool again, float[N,8] next) {
            again = Identity(on)  product = MatMul(h, second)  next = Add(product, x)
        }>
    }"""
    model = model_from(text, first=weight(8, 8), second=normal(8, 8) / 3, three=np.int64(3), go=np.bool_(True))
    case = Case(model, {"x": normal(24, 8)})
    samples = case.data.calibration
    seen, done = walked(Plan(case.model, {}, {}), samples, ["a", "product"])
    assert done == [{"a"}, {"product"}] and len(seen["product"]) == 3 * len(seen["a"])
    torch.testing.assert_close(seen["product"][0], seen["a"][0] @ torch.from_numpy(normal(8, 8) / 3))


def test_the_evaluator_gives_one_sqnr_by_blocks_and_whole(small_blocks):
    case = Case(residual_cnn(), images())
    plan = case.calibrated()
    evaluator = Evaluator(TorchExecutor(plan), case.data.select, 8)
    assert 10 < evaluator.plan_sqnr_db(plan) == evaluator.sqnr_db(TorchExecutor(plan)) < 60


def test_the_size_of_a_block_does_not_change_the_file(tmp_path, monkeypatch):
    def written():
        result = quantmill.quantize(chain(), normal(200, 16), output_dir=tmp_path, verify="none", refine="gptq")
        return result.model_path.read_bytes()

    whole = written()
    monkeypatch.setattr(driver, "BLOCK_BYTES", 1)
    assert written() == whole
    monkeypatch.setattr(statistics_module, "_MAX_HESSIAN_BYTES", 0)  # GPTQ then makes its own pass.
    assert written() == whole


def test_the_default_reads_all_calibration_samples_once(tmp_path, monkeypatch):
    batches, reads = Samples.batches, []

    def counted(samples):
        count = 0
        for batch in batches(samples):
            count += batch.count
            yield batch
        reads.append(count)

    monkeypatch.setattr(Samples, "batches", counted)
    result = quantmill.quantize(chain(width=256), normal(400, 256), output_dir=tmp_path, verify="none")
    assert "gptq_gain_db" in result.metrics and reads.count(128) == 1 and max(reads) == 128


def test_stored_hessians_are_those_of_the_inputs_and_follow_a_rescaling(tmp_path):
    case = Case(chain(1), {"h0": normal(100, 16)})
    samples, (layer,) = case.data.calibration, layers_of(case.calibrated())
    collect_statistics(case.model, ["h0"], samples, with_hessians=True).save(tmp_path)
    hessian, factors = Statistics.load(tmp_path).hessians[key_of(layer)], torch.linspace(1, 9, 16)
    rows = torch.from_numpy(np.concatenate([batch.inputs["h0"] for batch in samples.batches()])) / factors
    assert hessian.rows == len(rows)
    torch.testing.assert_close(hessian.divided(factors).of(layer, "cpu")[0], rows.T @ rows, atol=1e-4, rtol=1e-4)
