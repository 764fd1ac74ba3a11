import numpy as np
import pytest
import torch

from quantmill import TorchExecutor
from quantmill.settings import TrainSettings
from quantmill.stages.blocks import ActivationCache, find_blocks
from quantmill.stages.training.blockwise import block_units
from tests.support.models import Case, model_from, normal, weight
from tests.support.training import bytes_of, cnn, encoder, gain_db, start_of, trained


def test_residual_and_attention_blocks_stay_whole_and_side_inputs_are_carried():
    assert [block.outputs for block in find_blocks(start_of(cnn()))] == [("p",), ("f",), ("y",)]
    blocks = find_blocks(start_of(encoder()))
    assert [block.outputs for block in blocks] == [("embedded",), ("normed",), ("y",)]
    assert [block.carried for block in blocks] == [("embedded", "mask", "size"), ("normed", "size"), ()]


def test_a_long_skip_does_not_make_one_block_of_the_whole_model():
    layers = "\n".join(f"m{i} = MatMul(h{i}, w{i}) h{i + 1} = Relu(m{i})" for i in range(20))
    weights = {f"w{i}": weight(8, 8, seed=i) for i in range(20)}
    proto = model_from(f"g (float[N,8] h0) => (float[N,8] y) {{ {layers} y = Add(h20, h1) }}", **weights)
    case = Case(proto, {"h0": normal(64, 8)}, "academic", "w4a4")
    blocks = find_blocks(case.dispatched())
    assert [block.carried for block in blocks] == [("h1",), ("h1", "h9"), ("h1", "h17"), ()]
    assert len(trained(case, scope="blocks", steps=10, weight_rate=0.003).tuned) > 8


@pytest.mark.parametrize(
    ("case", "settings"),
    [(cnn, dict(method="lsq")), (cnn, dict(method="adaround", drop=0.5)), (encoder, dict(method="pact"))],
)
def test_block_wise_training_lowers_the_error_on_unseen_samples(case, settings):
    history = {}
    plan = trained(case(), history=history, scope="blocks", steps=40, weight_rate=0.0025, **settings)
    assert gain_db(case(), plan) > 0.25
    assert [step for step, figures in history.items() if "block_loss" in figures] == list(range(1, 121))


def test_the_scopes_chain():
    history = {}
    trained(cnn(), history=history, scope="both", steps=10)
    assert [step for step, figures in history.items() if "train_loss" in figures] == list(range(31, 41))
    assert history[30]["held_out_sqnr_db"] > 0


@pytest.mark.parametrize("case", [cnn, encoder])
def test_shuffled_inputs_stay_paired_with_their_targets(case):
    case = case("academic", "w8a8")
    settings = TrainSettings("lsq", scope="blocks")
    units = block_units(TorchExecutor(start_of(case)), case.data.fit, case.data.select, settings, seed=3)
    losses = [unit.loss(unit.targets(unit.read(step), step)).item() for unit in units for step in range(30)]
    assert len(losses) == 90 and max(losses) < 0.01


def test_spilling_to_disk_changes_nothing():
    kept, spilled = (trained(encoder(), scope="blocks", steps=10, cache_mb=size) for size in (100, 0))
    assert kept.tuned and bytes_of(encoder(), kept) == bytes_of(encoder(), spilled)


def test_the_cache_spills_just_what_exceeds_its_budget(tmp_path):
    cache, words = ActivationCache(tmp_path, max_bytes=900), np.array(["a"], object)
    for key in range(3):
        cache[key] = {"x": torch.full((100,), float(key)), "words": words}
    assert len(list(tmp_path.iterdir())) == 1 and [cache[key]["x"][0] for key in range(3)] == [0, 1, 2]
    assert cache[2]["words"] is words
    cache[0] = {}
    cache[2] = cache[2]
    assert not list(tmp_path.iterdir())
