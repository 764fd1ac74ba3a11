import shutil

import numpy as np
import pytest
import torch

from quantmill.data.checks import leakage
from tests.data.builders import gathered, in_order, labels_of, model, opened, spec

VECTOR = model(spec("x", "n", 2))


def numbered(count):
    return np.repeat(np.arange(count, dtype=np.float32)[:, None], 2, axis=1)


def numbers(samples):
    return gathered(samples)[:, 0].astype(int).tolist()


def test_a_small_set_gives_an_eighth_each_to_select_and_verify():
    split = opened(VECTOR, source=numbered(80))
    assert (len(split.fit), len(split.select), len(split.verify)) == (60, 10, 10)
    assert sorted(numbers(split.fit) + numbers(split.select) + numbers(split.verify)) == list(range(80))
    assert split.warnings == ()
    assert split.eval_digest is None


def test_a_large_set_caps_the_held_out_parts_and_draws_from_everywhere():
    split = opened(VECTOR, source=numbered(20_000))
    assert (len(split.calibration), len(split.select), len(split.verify)) == (128, 256, 1024)
    assert {number // 2000 for number in numbers(split.calibration)} == set(range(10))


def test_with_evaluation_data_only_select_is_held_out():
    split = opened(VECTOR, source=numbered(80), eval_source=numbered(5) + 100)
    assert (len(split.fit), len(split.select)) == (70, 10)
    assert numbers(split.verify) == [100, 101, 102, 103, 104]
    assert split.digest == opened(VECTOR, source=numbered(80), eval_source=numbered(9) + 100).digest
    assert split.eval_digest == split.verify.digest


def test_the_seed_decides_the_split_and_data_samples_does_not():
    first, fewer, other = (opened(VECTOR, source=numbered(80), **s) for s in ({}, {"samples": 5}, {"seed": 1}))
    assert (numbers(first.fit), first.fit.digest) == (numbers(fewer.fit), fewer.fit.digest)
    assert numbers(fewer.calibration) == numbers(first.fit)[:5]
    assert numbers(other.fit) != numbers(first.fit)
    assert len({first.digest, fewer.digest, other.digest}) == 3
    assert "Raise data.samples" in fewer.warnings[0]


@pytest.mark.parametrize("count", range(1, 8))
def test_a_tiny_set_is_used_for_everything_with_a_warning(count):
    split = opened(VECTOR, source=numbered(count))
    for part in (split.calibration, split.select, split.verify):
        assert sorted(numbers(part)) == list(range(count))
    assert len(split.warnings) == 1
    assert "calibrate, select and verify" in split.warnings[0]


def test_the_digest_follows_content_and_batches_but_not_place(tmp_path):
    values = numbered(16)
    np.savez(tmp_path / "a.npz", x=values)
    shutil.copy(tmp_path / "a.npz", tmp_path / "moved.npz")
    np.savez(tmp_path / "labelled.npz", x=values, labels=np.zeros(16, int))
    values[3, 1] += 1
    np.savez(tmp_path / "changed.npz", x=values)
    a, moved, labelled, changed = (
        in_order(VECTOR, tmp_path / f"{name}.npz") for name in ("a", "moved", "labelled", "changed")
    )
    assert a.digest == moved.digest
    others = [labelled, changed, a.with_batch_size(3), a.take([0, 1]), a.take([1, 0])]
    assert len({samples.digest for samples in [a, *others]}) == 6


def test_take_reorders_and_batches_are_the_models_own_copy():
    values = numbered(10).astype(np.float64)
    samples = in_order(VECTOR, source={"x": values, "labels": np.arange(10)}).take([7, 2, 2, 9, 0]).with_batch_size(2)
    batches = list(samples.batches())
    assert [batch.count for batch in batches] == [2, 2, 1]
    assert numbers(samples) == labels_of(samples) == [7, 2, 2, 9, 0]
    for batch in batches:
        array = batch.inputs["x"]
        assert array.dtype == np.float32 and array.flags.writeable and array.flags.c_contiguous
    assert list(samples.take([]).batches()) == []


def test_a_fixed_batch_wins_and_its_padding_is_trimmed():
    samples = in_order(model(spec("x", 4, 2)), source={"x": numbered(6), "labels": np.arange(6)}).with_batch_size(32)
    full, short = samples.batches()
    assert (samples.batch_size, full.count, short.count) == (4, 4, 2)
    assert short.inputs["x"][:, 0].tolist() == [4, 5, 4, 5]
    assert short.labels.tolist() == [4, 5]
    assert short.trim(torch.arange(4)).tolist() == [0, 1]
    assert short.trim(np.arange(8)).tolist() == [0, 1, 2, 3]
    assert short.trim(np.arange(3)).tolist() == [0, 1, 2]
    assert short.trim(np.array(1.0)) == 1
    assert len(full.trim(np.arange(100))) == 100


def test_a_split_can_fall_back_to_batches_of_one():
    split = opened(VECTOR, source=numbered(16)).one_at_a_time()
    assert {part.batch_size for part in (split.fit, split.calibration, split.select, split.verify)} == {1}


def test_a_constant_input_is_reported_but_a_constant_mask_is_not():
    interface = model(spec("x", "n", 2), spec("mask", "n", 2, dtype="int64"))
    mask = np.ones((80, 2), int)
    assert opened(interface, source={"x": numbered(80), "mask": mask}).warnings == ()
    assert "'x' is constant" in opened(interface, source={"x": np.zeros((80, 2)), "mask": mask}).warnings[0]


def test_evaluation_samples_that_calibrate_are_found_by_content():
    shared = gathered(opened(VECTOR, source=numbered(80)).calibration)[:3]
    split = opened(VECTOR, source=numbered(80), eval_source=np.concatenate([numbered(4) + 100, shared]))
    assert leakage(split, trains=False) == (
        3 / 7,
        "the evaluation samples include calibration or validation samples (3 of 7)",
    )


def test_bytes_for_a_float_image_input_look_unnormalized():
    pixels = np.random.default_rng(0).integers(0, 256, (64, 3, 4, 4), dtype=np.uint8)
    assert "not normalized" in opened(model(spec("x", "n", 3, 4, 4)), source=pixels).warnings[0]
    assert opened(model(spec("x", "n", 3, 4, 4, dtype="uint8")), source=pixels).warnings == ()
    assert opened(model(spec("x", "n", 3, 4, 4)), source=pixels / 255).warnings == ()
