import numpy as np
import pytest
import torch
import yaml

import quantmill
from quantmill import TorchExecutor
from quantmill.data import first
from quantmill.stages.blocks import ActivationCache
from quantmill.stages.hooks import rows_in_a_sample
from quantmill.stages.refine.fisher import Fisher, Fishers
from quantmill.stages.refine.layers import layers_of
from quantmill.stages.refine.reconstruction import needs_reconstruction, reconstruct_layers
from quantmill.stages.refine.regression import Moments
from tests.ops.random_graphs import random_model
from tests.support.models import (
    Case,
    images,
    layer_stack,
    model_from,
    normal,
    residual_cnn,
    run,
    sqnr_db,
    token_ids,
    transformer,
    weight,
)
from tests.support.training import encoder, gain_db, start_of

UNPROTECTED = {"name": "chip", "precisions": ["wN"], "rules": [{"ops": ["Conv"], "ports": ["weight"]}]}


def few_factors(count, seed):
    return {"h0": normal(count, 8, seed=seed) @ normal(8, 64, std=0.3)}


def reconstructed(case):
    return reconstruct_layers(case.calibrated("mse"), case.data.fit, "cpu")


def test_it_beats_rounding_each_layer_alone_on_unseen_samples(tmp_path):
    model, unseen, found = layer_stack(), few_factors(128, 1), {}
    for tries in (False, True):
        settings = dict(precision="w4a8", refine__reconstruct=tries, output_dir=tmp_path)
        result = quantmill.quantize(model, few_factors(1000, 0), **settings)
        found[tries] = sqnr_db(run(model, unseen)[0], run(result.model_path, unseen)[0])
        assert ("reconstruction_gain_db" in result.metrics) == tries
    assert found[True] > found[False] + 1


def pooled():
    """Only each channel's mean reaches the output, and the means vary in few directions."""
    text = """g (float[N,32,8,8] x) => (float[N,16,1,1] y) { a = Conv(x, w, b)  y = GlobalAveragePool(a) }"""
    return model_from(text, w=weight(16, 32, 1, 1), b=normal(16, std=0.01))


def textures(count, seed):
    return {
        "x": normal(count, 32, 8, 8, seed=seed) + (normal(count, 3, seed=seed + 1) @ normal(3, 32))[..., None, None] / 8
    }


def test_the_fisher_matrix_spends_the_precision_on_what_reaches_the_outputs(monkeypatch):
    case, unseen = Case(pooled(), textures(256, 0), UNPROTECTED, "w3"), textures(64, 5)
    with_fisher = sqnr_db(run(case.proto, unseen)[0], run(case.exported(reconstructed(case)), unseen)[0])
    monkeypatch.setattr(Fishers, "take", lambda self, layer: None)
    assert with_fisher > sqnr_db(run(case.proto, unseen)[0], run(case.exported(reconstructed(case)), unseen)[0]) + 2


def test_the_fisher_matrix_about_a_mean_is_that_of_the_centred_inputs():
    [layer] = layers_of(Case(pooled(), textures(16, 0), UNPROTECTED, "w3").calibrated())
    inputs, gradient, mean = map(torch.from_numpy, (normal(4, 32, 8, 8) + 3, normal(4, 16, 8, 8), normal(32) + 3))

    def matrix(given, about):
        torch.manual_seed(0)
        (fisher := Fisher(layer, 4)).add(given, gradient, 4)
        return fisher.mixed_into(torch.eye(32)[None], about)

    with torch.random.fork_rng([]):
        torch.testing.assert_close(matrix(inputs, mean), matrix(inputs - mean[:, None, None], 0.0), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("settings", "tries"),
    [
        (dict(precision="w2a4"), True),
        (dict(precision="w2a4", train="none", train__weights="lsq"), True),
        (dict(precision="w2a4", train="lsq"), False),
        (dict(precision="w2a4", train="lsq", train__scope="model"), True),
        (dict(precision="w2a4", train="lsq", train__weights="none"), True),
        (dict(precision="w4a8", train="lsq"), True),
    ],
)
def test_weights_under_4_bits_are_left_to_block_wise_training(settings, tries, tmp_path):
    quick = dict(target="academic", verify="none", train__steps=2, output_dir=tmp_path)
    result = quantmill.quantize(layer_stack(depth=3), few_factors(128, 0), **quick, **settings)
    assert ("reconstruction_gain_db" in result.metrics) == tries


@pytest.mark.parametrize("layer", ["Conv<pads=[1,1,1,1], group=2>(a, w, b)", "MatMul(a, m)"])
def test_a_layer_makes_up_for_the_error_of_the_skip_that_is_added_to_it(layer):
    """The skip is rounded to 2 bits. The layer's own result is all but nothing, yet it reads the skip's source."""
    is_conv = layer.startswith("Conv")
    text = f"""g (float[N,4,8,8] a) => (float[N,4,8,8] y) {{
        skip = {"Conv<group=2>(a, k)" if is_conv else "MatMul(a, n)"}  own = {layer}  y = Add(own, skip)
    }}"""
    kernels = dict(k=weight(4, 2, 1, 1), n=weight(8, 8), w=weight(4, 2, 3, 3), m=weight(8, 8, seed=1), b=normal(4))
    model, unseen = model_from(text, **kernels), {"a": normal(32, 4, 8, 8, seed=1)}
    case = Case(model, {"a": normal(256, 4, 8, 8)}, "academic", "w8a8", ({"name": "SKIP", "precision": "w2a8"},))
    before, after = (
        sqnr_db(run(model, unseen)[0], run(case.exported(plan), unseen)[0])
        for plan in (case.calibrated("mse"), reconstructed(case))
    )
    assert after > before + 6


def test_it_helps_a_transformer_with_padding():
    case = encoder("onnxruntime", "w4a8")
    assert gain_db(case, reconstruct_layers(start_of(case), case.data.fit, "cpu")) > 1


@pytest.mark.parametrize("target", ["onnxruntime", "qnn", "npu-pow2", "tensorrt", "openvino"])
@pytest.mark.slow
def test_the_result_keeps_to_the_target_and_is_the_same_every_time(target, tmp_path):
    settings = dict(target=target, refine="reconstruction", output_dir=tmp_path)
    files = [quantmill.quantize(residual_cnn(), images(128), **settings).model_path.read_bytes() for _ in range(2)]
    assert (
        files[0]
        == files[1]
        != quantmill.quantize(residual_cnn(), images(128), **settings | {"refine": "none"}).model_path.read_bytes()
    )


@pytest.mark.parametrize("seed", range(30))
def test_it_leaves_a_random_graph_finite_and_no_worse_than_by_chance(seed):
    model, make_feed = random_model(seed)
    case = Case(model, make_feed(96), "academic", "w4a8")
    start = case.calibrated("mse")
    plan = reconstruct_layers(start, case.data.fit, "cpu") or start
    for expected, before, after in zip(
        run(model, case.feed), *(TorchExecutor(each).run(case.feed).values() for each in (start, plan)), strict=True
    ):
        assert sqnr_db(expected, after) > min(sqnr_db(expected, before), 30) - 4


def test_inputs_that_never_vary_or_overflow_leave_a_layer_usable():
    model = model_from("g (float[N,8] x) => (float[N,4] y) { y = Gemm(x, w, b) }", w=weight(8, 4), b=normal(4))
    for rows in (np.ones((32, 8), np.float32), normal(32, 8, std=1e25)):
        plan = reconstructed(Case(model, {"x": rows}, precision="w4a8"))
        assert all(tensor.isfinite().all() for tensor in plan.tuned.values())
        assert layers_of(plan)[0].config.scale.isfinite().all()


@pytest.mark.parametrize("centred", [True, False])
def test_moments_in_batches_are_those_of_all_the_rows_beside_a_large_mean(centred):
    inputs, owed, moments = torch.tensor(normal(2, 90, 5) + 1000), torch.tensor(normal(2, 90, 3) + 1), Moments()
    for parts in zip(inputs.split(32, 1), owed.split(32, 1), strict=True):
        moments.add(*parts)
    inputs = inputs.double() - centred * inputs.double().mean(1, keepdim=True)
    for found, other in zip(moments.sums(centred), (inputs, owed.double()), strict=True):
        np.testing.assert_allclose(found, inputs.mT @ other, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(("precision", "is_needed"), [("w8a8", 0), ("w4a8", 1), ("w4a4", 0), ("w2a4", 1), ("w4", 1)])
def test_auto_tries_it_where_the_weights_are_the_coarser_side(precision, is_needed):
    case = Case(residual_cnn(), images(), "academic", precision)
    assert needs_reconstruction(case.calibrated(), case.data.fit) == is_needed
    assert not needs_reconstruction(case.calibrated(), first(case.data.fit, 12))


def test_auto_goes_on_without_it_when_a_later_sample_is_bad(tmp_path):
    data = token_ids(200)
    data["ids"][Case(transformer(), data).data.fit.indices[60]] = 1000
    settings = dict(precision="w4a8", data__samples=32, output_dir=tmp_path)
    result = quantmill.quantize(transformer(), data, **settings)
    assert any(warning.startswith("Reconstruction was left out.") for warning in result.warnings)
    with pytest.raises(quantmill.InputError):
        quantmill.quantize(transformer(), data, refine="reconstruction", **settings)


def test_the_outputs_are_not_cached(monkeypatch):
    text = "g (float[N,4,16] x) => (float[N,4,500] y) { a = MatMul(x, v)  t = Tanh(a)  y = MatMul(t, w) }"
    case, names = Case(model_from(text, v=weight(16, 16), w=weight(16, 500)), {"x": normal(64, 4, 16)}), set()
    store = ActivationCache.__setitem__
    monkeypatch.setattr(ActivationCache, "__setitem__", lambda *args: (names.update(args[2]), store(*args)))
    reconstructed(case)
    assert names == {"x", "t"}


@pytest.mark.parametrize("batch", ["N", "4"])
def test_the_repeats_that_fill_a_fixed_batch_are_no_rows(batch):
    model = model_from(f"g (float[{batch},6,8] x) => (float[{batch},6,4] y) {{ y = MatMul(x, w) }}", w=weight(8, 4))
    case = Case(model, {"x": normal(32, 6, 8)})
    assert rows_in_a_sample(TorchExecutor(case.model), {"x": -1}, case.data.fit) == [("x", 6)]


def test_a_search_keeps_it_out_and_so_does_its_saved_config(tmp_path):
    settings = dict(precision="w4a8", search="auto", search__objective="size", gate__min_sqnr_db=1, output_dir=tmp_path)
    result = quantmill.quantize(layer_stack(), few_factors(256, 0), **settings)
    saved = yaml.safe_load((tmp_path / "config.yaml").read_text())
    assert "reconstruction_gain_db" not in result.metrics
    assert saved["overrides"] == [] and not saved["refine"]["reconstruct"]
