"""QAT on the user's own labels, loss and score."""

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

import quantmill
from quantmill import InputError
from quantmill.data import Batch
from quantmill.pipeline import stages
from quantmill.settings import TrainSettings
from quantmill.stages.training import fit_to_budget
from quantmill.stages.training.own_loss import OwnLoss
from tests.support.models import images, residual_cnn, run
from tests.support.training import cnn, start_of, trained

QUICK = dict(target="academic", precision="w4a4", calibration="minmax", refine="none", verify="none")
IMAGES = images(256)["x"]
TEACHER = run(residual_cnn(), {"x": IMAGES})[0]


def quantized(data, folder, eval=None, settings=QUICK, **train):
    train = dict(method="lsq", steps=40, batch_size=16, weight_rate=0.05, bfloat16=False) | train
    return quantmill.quantize(residual_cnn(), data, eval=eval, train=train, output_dir=folder, **settings)


def outputs_of(result):
    return run(result.model_path, {"x": IMAGES})[0]


@pytest.mark.parametrize(
    "loss",
    [
        torch.nn.CrossEntropyLoss(),
        "torch.nn.functional.cross_entropy",
        {"_target_": "torch.nn.CrossEntropyLoss", "label_smoothing": 0.1},
    ],
)
def test_a_torch_criterion_teaches_the_file_what_the_float_model_gets_wrong(loss, tmp_path):
    rarest = np.bincount(TEACHER.argmax(1), minlength=TEACHER.shape[1]).argmin()
    result = quantized({"x": IMAGES, "labels": np.full(256, rarest, np.int32)}, tmp_path, loss=loss)
    assert (TEACHER.argmax(1) == rarest).mean() < 0.2 < 0.9 < (outputs_of(result).argmax(1) == rarest).mean()
    assert any("a loss lower by" in note for note in result.notes)


def lowered(outputs, labels, teacher):
    assert labels is None and not teacher.requires_grad
    return functional.mse_loss(outputs, teacher - 0.3)


def test_a_loss_may_take_the_float_outputs_and_needs_no_labels_then(tmp_path):
    assert (outputs_of(quantized(IMAGES, tmp_path, loss=lowered)) - TEACHER).mean() == pytest.approx(-0.3, abs=0.1)


class Detection(Dataset):
    """As torchvision's: a map for each image, with as many boxes as it has objects."""

    def __len__(self):
        return 64

    def __getitem__(self, index):
        target = {"boxes": torch.full((index % 3, 4), index), "name": f"{index}.jpg", "more": [{"id": index}]}
        return torch.from_numpy(IMAGES[index]), target


@pytest.mark.parametrize(
    "given",
    [Detection, lambda: DataLoader(Detection(), 5, shuffle=True), lambda: map(Detection().__getitem__, range(64))],
)
def test_structured_targets_reach_the_loss_and_the_score_with_their_samples(given, tmp_path):
    sizes, scored = [], []

    def check(targets, teacher, kind):
        for target, row in zip(targets, teacher, strict=True):
            index = int(target["more"][0]["id"])
            assert isinstance(target["boxes"], kind) and target["boxes"].shape == (index % 3, 4)
            assert target["name"] == f"{index}.jpg" and np.abs(np.asarray(row) - TEACHER[index]).max() < 1e-4

    def loss(outputs, targets, teacher):
        check(targets, teacher, torch.Tensor)
        sizes.append(len(targets))
        return functional.mse_loss(outputs, teacher)

    def score(outputs, targets):
        scored.extend(target["boxes"] for target in targets)
        return [len(target["boxes"]) for target in targets]

    settings = QUICK | dict(verify="auto", eval__score=score)
    result = quantized(given(), tmp_path, eval=Detection(), settings=settings, loss=loss, steps=3)
    assert sizes.count(16) == 3 and all(isinstance(boxes, np.ndarray) for boxes in scored)
    assert result.metrics["score"] == pytest.approx(np.mean(np.arange(64) % 3))


def test_structured_targets_without_a_score_are_said_to_go_unscored(tmp_path, caplog):
    quantized(Detection(), tmp_path, steps=1)
    assert "The labels are not scored: the labels are maps or lists" in caplog.text


def test_labels_of_different_lengths_share_a_training_batch(tmp_path):
    seen = []

    def loss(outputs, labels):
        seen.append([len(row) for row in labels])
        return outputs.square()

    quantized([(image, np.ones(1 + i % 3)) for i, image in enumerate(IMAGES)], tmp_path, loss=loss, steps=1)
    assert any(len(lengths) == 16 and set(lengths) == {1, 2, 3} for lengths in seen)


@pytest.mark.parametrize("stored", [False, True])
def test_labels_whose_shape_varies_are_a_list_even_where_a_batch_of_them_could_stack(stored, tmp_path):
    kinds, data = set(), [(image, np.ones((1 + (i == 7), 4))) for i, image in enumerate(IMAGES[:32])]
    if stored:
        (tmp_path / "data").mkdir()
        for index, (image, boxes) in enumerate(data):
            np.savez(tmp_path / "data" / f"{index}.npz", x=image, labels=boxes)

    def loss(outputs, labels):
        kinds.add(type(labels))
        return outputs.square()

    quantized(tmp_path / "data" if stored else data, tmp_path / "out", loss=loss, steps=4, batch_size=2)
    assert kinds == {list}


def test_a_loss_that_is_nan_from_the_start_is_said_to_be(tmp_path):
    result = quantized(IMAGES, tmp_path, loss=lambda outputs, labels, teacher: (-outputs.square()).log(), steps=2)
    assert any("train.loss was NaN" in warning for warning in result.warnings)


def test_an_epoch_reads_each_sample_once_and_keeps_none(tmp_path):
    reads = []

    class Stream(Dataset):
        def __len__(self):
            return 256

        def __getitem__(self, index):
            reads.append(index)
            return IMAGES[index], index

    def loss(outputs, labels):
        if torch.is_grad_enabled() and len(labels) == 16:
            assert reads[-16:] == labels.tolist()
            steps.append(labels.tolist())
        return outputs.square()

    steps = []
    quantized(Stream(), tmp_path, loss=loss, steps=None, epochs=2, cache_mb=0)
    first, second = np.reshape(steps, (2, 192))  # A quarter is held out.
    assert len(set(first)) == 192 and set(first) == set(second) and first.tolist() != second.tolist()


def test_a_time_budget_cuts_epochs_short_and_never_lengthens_them():
    settings = TrainSettings("lsq", epochs=2, max_minutes=600)
    fitted = fit_to_budget(start_of(cnn()), cnn().data.fit, cnn().data.select, settings)
    assert fitted == TrainSettings("lsq", steps=2 * (len(cnn().data.fit) // 8))


def mean_output(outputs, labels):
    return outputs["y"].mean(1)


@pytest.mark.parametrize("higher_is_better", [True, False])
def test_selection_by_score_keeps_training_only_if_the_score_gains(higher_is_better, tmp_path):
    settings = QUICK | dict(calibration="mse", eval__score=mean_output, eval__higher_is_better=higher_is_better)
    result = quantized(IMAGES, tmp_path, settings=settings, loss=lowered, select="score")
    assert any("withdrawn" in warning for warning in result.warnings) == higher_is_better
    assert (outputs_of(result) - TEACHER).mean() == pytest.approx(0 if higher_is_better else -0.3, abs=0.1)


def test_the_curve_of_the_held_out_loss_is_logged():
    history = {}
    trained(cnn(), history=history, loss=f"{__name__}.lowered", steps=10)
    losses = [metrics["held_out_loss"] for metrics in history.values() if "held_out_loss" in metrics]
    assert len(losses) == 6 and history[10]["training_gain_loss"] == pytest.approx(losses[0] - min(losses), rel=0.01)


@pytest.mark.parametrize(
    ("train", "message"),
    [
        (dict(loss="no_such.loss"), "cannot be imported"),
        (dict(loss=3), "Give a dotted path"),
        (dict(loss=functional.cross_entropy), "gets no labels"),
        (dict(loss=lambda outputs, labels, teacher: 1.0), "returned a float"),
        (dict(loss=lambda outputs, labels, teacher: outputs.detach().sum()), "has no gradient"),
        (dict(loss=lambda outputs, labels, teacher: outputs["y"]), r"failed with \w+Error"),
        (dict(loss=lambda outputs: outputs), r"train.loss=lambda cannot be called as loss\(outputs, labels\)"),
        (dict(loss=lambda outputs, teacher: outputs), "a third named teacher"),
        (dict(loss=lowered, scope="blocks"), "needs the model's outputs"),
        (dict(select="loss"), "Add train.loss"),
        (dict(select="score"), "nothing to score in data.path"),
        (dict(epochs=1), "both say how long"),
        (dict(loss=lambda outputs, labels, teacher: outputs.sum(), processes=2), "top level of a module"),
    ],
)
@pytest.mark.filterwarnings("ignore:Using a non-tuple")
def test_a_mistake_is_named_before_the_work(train, message, tmp_path, monkeypatch):
    monkeypatch.delattr(stages, "load_model")
    with pytest.raises(InputError, match=message):
        quantized(IMAGES, tmp_path, **train)


def test_a_torch_criterion_on_several_outputs_names_them():
    outputs = {"boxes": torch.zeros(2, 4), "scores": torch.zeros(2, 3)}
    loss = OwnLoss({"_target_": "torch.nn.CrossEntropyLoss"}, torch.device("cpu"))
    with pytest.raises(quantmill.InputError, match="several: boxes, scores"):
        loss(outputs, torch.zeros(2).long(), None, Batch({}, None, 2))
