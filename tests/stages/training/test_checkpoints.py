import pytest

from quantmill import InputError
from quantmill.stages.training import checkpoint, loop
from quantmill.stages.training.unit import Unit
from tests.support.training import bytes_of, cnn, trained


@pytest.fixture(autouse=True)
def frequent_checkpoints(monkeypatch):
    monkeypatch.setattr(loop, "_SECONDS_BETWEEN_SAVES", 0)


def interrupt(folder, at, **settings):
    def on_step(step, figures):
        if step == at:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        trained(cnn(), checkpoints=folder, on_step=on_step, **settings)


@pytest.mark.parametrize(
    ("settings", "at", "steps_left"),
    [
        (dict(method="lsq", drop=0.3, steps=20), 7, 12),
        (dict(method="pact", scope="both", steps=10), 14, 26),
        (dict(method="adaround", scope="both", steps=10), 36, 4),
    ],
)
def test_an_interrupted_run_resumes_where_it_was_with_the_same_result(tmp_path, monkeypatch, settings, at, steps_left):
    undisturbed, resumed, taken, step = {}, {}, [], Unit.step
    expected = trained(cnn(), history=undisturbed, **settings)
    interrupt(tmp_path, at, **settings)
    monkeypatch.setattr(Unit, "step", lambda *arguments: taken.append(1) or step(*arguments))
    plan = trained(cnn(), history=resumed, checkpoints=tmp_path, **settings)
    assert expected.tuned and bytes_of(cnn(), plan) == bytes_of(cnn(), expected)
    assert resumed == undisturbed and len(taken) == steps_left


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: b"", lambda data: data[:-9] + b"\x7f" * 9])
def test_a_damaged_checkpoint_starts_over(tmp_path, damage):
    interrupt(tmp_path, 4, steps=10)
    (file,) = tmp_path.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert bytes_of(cnn(), trained(cnn(), checkpoints=tmp_path, steps=10)) == bytes_of(cnn(), trained(cnn(), steps=10))


def test_a_newer_checkpoint_is_refused_and_kept(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "CHECKPOINT_FORMAT", checkpoint.CHECKPOINT_FORMAT + 1)
        interrupt(tmp_path, 4, steps=10)
    with pytest.raises(InputError, match="Upgrade quantmill"):
        trained(cnn(), checkpoints=tmp_path, steps=10)
    assert len(list(tmp_path.iterdir())) == 1


def test_training_goes_on_where_no_checkpoint_can_be_written(tmp_path):
    (tmp_path / "file").touch()
    assert trained(cnn(), checkpoints=tmp_path / "file" / "folder", steps=10).tuned
