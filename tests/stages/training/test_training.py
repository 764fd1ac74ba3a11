from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from quantmill import InputError, TorchExecutor, TorchQuantizeDelegate
from quantmill.data import Batch
from quantmill.data.source import IGNORED_TOKEN
from quantmill.numerics import valid_scale
from quantmill.settings import TrainSettings, choice, choice_names
from quantmill.stages.report import TrainingCurves
from quantmill.stages.training import LSQDelegator, autocast, fit_to_budget, train
from quantmill.stages.training.augmentation import draw_warps, holds_masks, warped
from quantmill.stages.training.losses import Reference, class_labels, cross_entropies, excess_cross_entropy
from quantmill.stages.training.qdrop import QDrop
from quantmill.stages.training.schedule import scopes_for, steps_for
from quantmill.stages.training.whole_model import WholeModel
from tests.support.models import (
    Case,
    images,
    model_from,
    normal,
    optimized_op_types,
    residual_cnn,
    run,
    sqnr_db,
    value_named,
    weight,
)
from tests.support.training import bytes_of, cnn, encoder, gain_db, start_of, trained


@pytest.mark.parametrize("method", ["lsq", "pact", "adaround"])
def test_training_lowers_the_error_on_unseen_samples(method):
    history = {}
    plan = trained(cnn(), method, history)
    assert gain_db(cnn(), plan) > (1 if method == "adaround" else 2)
    assert [step for step, figures in history.items() if "train_loss" in figures] == list(range(1, 61))
    assert history[60]["scale_change"] > 0 if method != "adaround" else history[60]["scale_change"] == 0
    assert history[60]["clip_change"] > 0
    assert set(plan.tuned) == {"w1", "w2", "w3", "b1", "b2", "b3"}


def test_a_transformer_trains_but_its_embedding_table_does_not():
    case = encoder("onnxruntime", "w4a8")
    plan = trained(case)
    assert gain_db(case, plan) > 0.3 and "wq" in plan.tuned and "table" not in plan.tuned


def test_the_same_seed_gives_the_same_file():
    assert len({bytes_of(cnn(), trained(cnn(), steps=10, drop=0.5)) for _ in range(2)}) == 1


@pytest.mark.parametrize(("method", "scope"), [("lsq", "model"), ("pact", "model"), ("lsq", "both")])
def test_training_that_does_harm_is_withdrawn_biases_included(method, scope):
    curves = TrainingCurves()
    plan = trained(cnn(), method, on_step=curves.add, scope=scope, steps=5, weight_rate=50, scale_rate=5)
    assert bytes_of(cnn(), plan) == bytes_of(cnn(), start_of(cnn()))
    assert "withdrawn" in curves.findings().warnings[0]


def test_a_non_finite_loss_rolls_back_and_training_goes_on(monkeypatch):
    targets = WholeModel.targets

    def poisoned(self, feed, step):
        if step == 14:
            self.by_config[self.executor.plan.operations["C2"].inputs[1]].weight.data[0].fill_(float("nan"))
        return targets(self, feed, step)

    monkeypatch.setattr(WholeModel, "targets", poisoned)
    history = {}
    plan = trained(cnn(), history=history)
    assert "train_loss" not in history[15] and "train_loss" in history[30]
    assert gain_db(cnn(), plan) > 1


def test_a_nan_score_is_no_improvement(monkeypatch):
    scores = iter([10.0] + [float("nan")] * 9)
    monkeypatch.setattr(WholeModel, "measure", lambda self: {"held_out_sqnr_db": next(scores)})
    assert bytes_of(cnn(), trained(cnn(), steps=20)) == bytes_of(cnn(), start_of(cnn()))


def test_no_delegate_stays_installed_after_an_exception(monkeypatch):
    executors = []

    def fail(self, targets):
        executors.append(self.executor)
        raise KeyboardInterrupt

    monkeypatch.setattr(WholeModel, "loss", fail)
    with pytest.raises(KeyboardInterrupt):
        trained(cnn())
    (executor,) = executors
    assert all(executor.remove_quantize_delegate(port.config) is None for port in executor.plan.ports())
    assert bytes_of(cnn(), executor.plan) == bytes_of(cnn(), start_of(cnn()))


@pytest.mark.parametrize("method", ["lsq", "pact"])
def test_a_trained_file_keeps_its_integer_kernels_and_equals_the_simulation(method):
    case = cnn("onnxruntime", "w4a8")
    plan = trained(case, method)
    path = case.exported(plan)
    assert plan.tuned and optimized_op_types(path).count("QLinearConv") == 2
    with torch.no_grad():
        assert sqnr_db(TorchExecutor(plan).run(case.feed)["y"], run(path, case.feed)[0]) > 45


@pytest.mark.parametrize("method", ["lsq", "pact", "adaround"])
def test_power_of_two_scales_stay_so(method):
    target = choice("target", "academic")
    for kind in ("weights", "activations"):
        target[kind] |= {"power_of_two": True}
    plan = trained(Case(residual_cnn(), images(256), target, "w4a4"), method, steps=30)
    assert plan.tuned and all((torch.frexp(root.scale)[0] == 0.5).all() for root in plan.groups())


def scales(plan, of_weights):
    roots = [root for root, ports in plan.groups().items() if ports[0].value.is_initializer() == of_weights]
    return torch.cat([root.scale.flatten() for root in roots])


def test_weights_and_activations_choose_their_methods_apart():
    start = start_of(cnn())
    clips_only, weights_only = trained(cnn(), weights="none"), trained(cnn(), activations="none")
    assert not clips_only.tuned and torch.equal(scales(clips_only, True), scales(start, True))
    assert not torch.equal(scales(clips_only, False), scales(start, False))
    assert weights_only.tuned and torch.equal(scales(weights_only, False), scales(start, False))


def test_adaround_moves_no_weight_beyond_its_two_neighbours():
    plan = trained(cnn(), "adaround")
    variable = plan.variable(value_named(plan, "w2"))
    config = variable.dest_op_configs[0]
    nearest, step = config.fake_quantize(variable.stored_value), config.scale.reshape(-1, 1, 1, 1)
    torch.testing.assert_close(config.fake_quantize(variable.value), variable.value)
    inside = (variable.stored_value / step).abs() <= config.policy.qmax
    assert ((variable.value - variable.stored_value).abs() < step)[inside].all()
    assert ((variable.value - nearest).abs() > step / 2).any()


def test_qdrop_leaves_its_share_unrounded_and_only_while_training():
    plan = start_of(cnn())
    config, tensor = plan.operations["C2"].inputs[0], torch.rand(10_000, generator=torch.Generator().manual_seed(0))
    inner = LSQDelegator(config, plan.variable(value_named(plan, "p")))
    assert (QDrop(inner, 0.3)(tensor, config) == tensor).float().mean() == pytest.approx(0.3, abs=0.03)
    assert torch.equal(QDrop(inner.eval(), 0.3)(tensor, config), config.fake_quantize(tensor))


@pytest.mark.slow
def test_bfloat16_layers_train_as_well(monkeypatch):
    monkeypatch.setattr(autocast, "has_bfloat16", lambda device: True)
    narrow, wide = (trained(encoder(), bfloat16=choice, steps=30) for choice in (True, False))
    assert gain_db(encoder(), narrow) == pytest.approx(gain_db(encoder(), wide), abs=0.5)
    assert not torch.equal(narrow.tuned["wq"], wide.tuned["wq"]) and narrow.tuned["wq"].dtype == torch.float32


class Stretch(TorchQuantizeDelegate):
    def __init__(self, config, variable, factor):
        super().__init__()
        self.config, self.factor = config, factor


@pytest.mark.parametrize(
    ("delegate", "message"),
    [
        ({"_target_": "no_such.Delegate"}, "cannot be imported"),
        ({"_target_": f"{__name__}.Stretch"}, "missing 1 required positional argument: 'factor'"),
        ({"_target_": "builtins.slice"}, "Subclass TorchQuantizeDelegate"),
        ({"rate": 3}, "_target_: my_module.MyDelegate"),
        ("adaround", "train.activations cannot be 'adaround'"),
    ],
)
def test_a_bad_delegate_gets_one_clear_message(delegate, message):
    with pytest.raises(InputError, match=message):
        trained(cnn(), activations=delegate)


def test_a_time_budget_becomes_a_number_of_steps(caplog):
    def fitted(**given):
        return fit_to_budget(start_of(cnn()), cnn().data.fit, cnn().data.select, TrainSettings("lsq", **given))

    assert fitted(steps=50, max_minutes=600) == fitted(steps=50) == TrainSettings("lsq", steps=50)
    assert 1 < fitted(steps=10**9, max_minutes=10).steps < 10**7
    assert not caplog.text and fitted(max_minutes=1e-9).steps == 1 and "too short" in caplog.text


def augmented(inputs, seed, step):
    return warped(inputs, draw_warps(inputs, seed, step))


@pytest.mark.parametrize("shape", [(6, 3, 16, 12), (6, 16, 12, 3), (6, 1, 9, 9)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8])
def test_images_vary_with_the_step_and_pairs_stay_aligned(shape, dtype):
    left = torch.randint(10, 200, shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    varied, again, later = (augmented({"left": left, "right": left.clone()}, 0, step) for step in (0, 0, 1))
    assert (varied["left"].shape, varied["left"].dtype) == (shape, dtype) and varied["left"].min() >= 10
    assert torch.equal(varied["left"], varied["right"]) and torch.equal(varied["left"], again["left"])
    assert not torch.equal(varied["left"], left) and not torch.equal(varied["left"], later["left"])


@pytest.mark.parametrize("count", [1, 4, 5])
def test_strong_augmentation_mixes_each_image_with_its_neighbour_alone(count):
    images = torch.randn(count, 3, 16, 16, generator=torch.Generator().manual_seed(0), requires_grad=True)
    sources = torch.zeros(count, dtype=torch.bool)
    for step in range(8):
        result = warped({"x": images}, draw_warps({"x": images}, 0, step, is_strong=True))["x"]
        assert result.shape == images.shape and 0.3 < result.std() < 2
        sources |= torch.autograd.grad(result[0].square().sum(), images)[0].flatten(1).any(1)
    assert sources.tolist() == [index < 2 for index in range(count)]


def test_what_is_not_shaped_like_images_is_left_alone():
    inputs = {"features": torch.ones(4, 32, 9, 9), "sound": torch.ones(4, 1, 99), "ids": torch.ones(4, 1, 9, 9).long()}
    assert all(value is inputs[name] for name, value in augmented(inputs, 0, 0).items())


def test_an_additive_mask_is_told_from_grey_images():
    mask = np.triu(np.full((2, 1, 9, 9), np.finfo(np.float32).min), 1)
    assert holds_masks({"mask": mask}) and not holds_masks({"image": np.ones_like(mask), "words": np.array(["a"])})


def test_a_budget_for_blocks_never_steps_the_whole_model(monkeypatch):
    monkeypatch.delattr(WholeModel, "loss")
    settings = TrainSettings("lsq", steps=10**9, max_minutes=10, scope="blocks")
    assert 1 < fit_to_budget(start_of(cnn()), cnn().data.fit, cnn().data.select, settings).steps < 10**7


def test_hidden_positions_and_masked_scores_count_in_no_loss():
    teacher = {"y": torch.tensor([[[2.0, -torch.inf], [1.0, 1.0]]])}
    student = {"y": torch.tensor([[[3.0, -torch.inf], [50.0, 50.0]]])}
    reference = Reference.of(teacher, ["y"], torch.tensor([[True, False]]), masked=["y"])
    assert reference.squared_errors(student) @ reference.weights() == 0.25


def test_the_task_loss_counts_only_known_samples_that_got_worse():
    teacher, student = {"y": torch.zeros(4, 2)}, {"y": torch.tensor([[0.0, 1.0]] * 4)}
    labels = torch.tensor([0, 1, 7, IGNORED_TOKEN])
    loss = excess_cross_entropy(cross_entropies(teacher, ["y"], labels), student, labels)
    assert loss.item() == pytest.approx(np.log(1 + np.e) - np.log(2))
    assert cross_entropies(teacher, ["y"], torch.zeros(3).long()) == {}


def test_labels_steer_training_and_a_language_models_are_its_next_tokens():
    arrays = images(256)
    case = Case(residual_cnn(), arrays | {"labels": run(residual_cnn(), arrays)[0].argmax(1)}, "academic", "w3a3")
    steered, plain = (trained(case, steps=10, task_weight=weight) for weight in (1.0, 0.0))
    assert not torch.equal(steered.tuned["b3"], plain.tuned["b3"])
    text = replace(case.data.fit, source=type("Text", (), dict(paired=False, next_token=True)))
    assert class_labels(text, Batch({}, np.array([[5, 6, 7]]), 1)).tolist() == [[6, 7, IGNORED_TOKEN]]


def test_the_delegate_in_the_docs_trains(tmp_path, monkeypatch):
    page = (Path(__file__).parents[3] / "docs/extending/delegate.md").read_text()
    (tmp_path / "log_scale.py").write_text(page.partition("```python\n")[2].partition("```")[0])
    monkeypatch.syspath_prepend(tmp_path)
    plan = trained(cnn(), weights="none", activations={"_target_": "log_scale.LogScale", "pace": 2.0})
    assert gain_db(cnn(), plan) > 0 and not torch.equal(scales(plan, False), scales(start_of(cnn()), False))


@pytest.mark.parametrize(
    ("target", "precision"),
    [
        (name, item)
        for name in choice_names("target")
        for item in choice("target", name)["precisions"]
        if item != "fp16"
    ],
)
def test_every_target_trains_within_its_constraints(target, precision):
    case, method, scope = (cnn, "pact", "model") if "a" in precision else (encoder, "adaround", "both")
    case = case(target, precision.replace("N", "4").replace("M", "4"))
    history, start = {}, start_of(case)
    plan = trained(case, method, history, scope=scope, steps=1)
    assert "train_loss" in history[max(history)]
    for before, after in zip(start.groups(), plan.groups(), strict=True):
        assert after.policy == before.policy
        if after.scale is not None:
            assert torch.equal(valid_scale(after.scale, after.policy), after.scale)
            assert not after.policy.symmetric or not after.offset.any()
            assert after.fixed_range is None or torch.equal(after.scale, before.scale)
    assert np.isfinite(run(case.exported(plan), case.feed)[0]).all()


def test_under_4_bits_the_default_is_more_steps_in_both_scopes():
    narrow, wide, default = start_of(cnn()), start_of(cnn("onnxruntime", "w4a8")), TrainSettings("lsq")
    assert (scopes_for(narrow, default), scopes_for(wide, default)) == (["blocks", "model"], ["model"])
    fit, few = cnn().data.fit, TrainSettings("lsq", steps=7)
    assert steps_for(narrow, default, fit) > steps_for(wide, default, fit) > steps_for(narrow, few, fit) == 7
    assert steps_for(wide, default, replace(fit, runs_in_batches=False)) > 2 * steps_for(wide, default, fit)


def test_without_torchs_private_cpu_probes_training_is_in_float32(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: True)
    assert autocast.has_bfloat16(torch.device("cpu"))
    for name in ("_is_avx512_bf16_supported", "_is_amx_tile_supported"):
        monkeypatch.delattr(torch.cpu, name)
    assert not autocast.has_bfloat16(torch.device("cpu"))


@pytest.mark.parametrize("factor", [30, 1 / 30])
@pytest.mark.parametrize("of_weights", [False, True])
def test_ranges_that_start_far_off_end_as_well_as_good_ones(factor, of_weights):
    case, plan = cnn(), start_of(cnn()).copy()
    for root, ports in plan.groups().items():
        if ports[0].value.is_initializer() == of_weights:
            root.activate(factor * root.scale, root.offset)
    settings = TrainSettings("lsq", steps=60, scope="model", batch_size=32, weight_rate=0.01, bfloat16=False)
    assert gain_db(case, train(plan, case.data.fit, case.data.select, settings)) > gain_db(case, trained(case)) - 2


def test_training_helps_with_few_samples():
    case = Case(residual_cnn(), images(24), "academic", "w3a3")
    assert gain_db(case, trained(case)) > 1


def test_training_helps_each_of_several_outputs_whatever_their_sizes():
    text = """g (float[N,16] x) => (float[N,8] boxes, float[N,8] scores) {
        a = MatMul(x, w0)  r = Relu(a)  b = MatMul(r, w1)  s = Relu(b)
        c = MatMul(s, w2)  boxes = MatMul(c, w3)  d = MatMul(s, w4)  scores = MatMul(d, w5)
    }"""
    weights = {f"w{i}": weight(16, 8 if i in (3, 5) else 16, seed=i) * (1000 if i == 3 else 1) for i in range(6)}
    feed, unseen = ({"x": normal(256, 4, seed=seed) @ normal(4, 16)} for seed in (1, 2))
    case = Case(model_from(text, **weights), feed, "academic", "w3a6")
    result = trained(case, steps=200)
    outputs = (run(case.proto, unseen), *(run(case.exported(plan), unseen) for plan in (start_of(case), result)))
    assert all(
        sqnr_db(exact, after) > sqnr_db(exact, before) + 2 for exact, before, after in zip(*outputs, strict=True)
    )
