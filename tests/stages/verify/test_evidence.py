"""No accuracy gate is met on samples, or with a float model, that cannot show accuracy."""

import numpy as np
import pytest
import tokenizers

import quantmill
from tests.support.models import model_from, normal, run, transformer, weight

ROWS = normal(200, 16)
QUICK = dict(calibration="minmax", refine="none", search__floor_db=None)


def mlp(tail="y = Identity(o)", **changed):
    text = f"g (float[N,16] x) => (float[N,4] y) {{ h = Gemm(x, w, b)  r = Relu(h)  o = Gemm(r, v, c)  {tail} }}"
    return model_from(text, **dict(w=weight(16, 32), b=normal(32), v=weight(32, 4), c=normal(4)) | changed)


def gated(folder, model, data, **settings):
    return quantmill.quantize(model, data, gate__min_sqnr_db=10, output_dir=folder, **QUICK | settings)


def missed(folder, cause, model, data, **settings):
    with pytest.raises(quantmill.GateError, match=f"min_sqnr_db=10 is missed: .*, as .*{cause}") as miss:
        gated(folder, model, data, **settings)
    assert miss.value.result.metrics["sqnr_db"] > 10  # The figure alone would have met it.
    return "\n".join(miss.value.result.warnings)


@pytest.mark.parametrize(
    ("data", "evaluation", "cause"),
    [
        (np.zeros_like(ROWS), None, "samples are constant"),
        (ROWS * 0, None, "samples are constant"),
        (np.tile(ROWS[:1], (200, 1)), None, "samples are constant"),
        (ROWS, np.zeros_like(ROWS[:1]), "samples are constant"),
        (ROWS * 1e-8, None, "same outputs for every sample"),
        (ROWS[:1], None, r"validation samples \(1 of 1\)"),
        (ROWS[:7], None, r"validation samples \(7 of 7\)"),
        (np.tile(ROWS[:5], (40, 1)), None, r"validation samples \(25 of 25\)"),
        (ROWS, ROWS[::-1], r"validation samples \(153 of 200\)"),
    ],
)
def test_samples_that_show_nothing_meet_no_gate(data, evaluation, cause, tmp_path):
    assert "Accuracy cannot be verified" in (warnings := missed(tmp_path, cause, mlp(), data, eval=evaluation))
    assert warnings.count("evaluation samples include") <= 1


def test_a_few_duplicates_get_a_warning_and_meet_the_gate(tmp_path):
    result = gated(tmp_path, mlp(), ROWS, eval=np.concatenate([ROWS[:10], normal(40, 16)]))
    warnings = "\n".join(result.warnings)
    assert "optimistic, as the evaluation samples include" in warnings and "cannot be verified" not in warnings


def test_samples_that_only_training_would_use_are_held_out_without_it(tmp_path):
    rows = normal(6000, 16)
    assert gated(tmp_path, mlp(), rows, eval=rows, data__batch_size=500).metrics["sqnr_db"] > 25
    missed(tmp_path, "6,000 of 6,000", mlp(), rows, eval=rows, data__batch_size=500, train="lsq", train__steps=1)


def test_a_nan_weight_is_named(tmp_path):
    broken = weight(32, 4)
    broken[3, 1] = np.nan
    assert "hold such values (v)" in missed(tmp_path, "NaN or infinity in y", mlp(v=broken), ROWS)


def test_a_nan_on_the_last_sample_counts_and_a_mask_does_not(tmp_path):
    text = "m = ReduceMax<axes=[1]>(x)  d = Sub(limit, m)  s = Sqrt(d)  z = Mul(s, zero)  y = Add(o, z)"
    model, evaluation = mlp(text, limit=np.float32(9), zero=np.float32(0)), normal(300, 16)
    evaluation[-1, 0] = 10
    assert "Check the samples" in missed(tmp_path, "NaN or infinity in y", model, ROWS, eval=evaluation)
    assert gated(tmp_path, mlp("y = Add(o, mask)", mask=np.float32([0, 0, 0, -np.inf])), ROWS).metrics["sqnr_db"] > 25


def test_a_float_score_near_chance_meets_no_gate(tmp_path):
    rows, model = normal(400, 16), mlp(c=np.zeros(4, np.float32), b=np.zeros(32, np.float32))
    labels = run(model, {"x": rows})[0].argmax(1)
    gated(tmp_path, model, ROWS, eval={"x": rows, "labels": labels}, gate__max_drop=10)
    shuffled = {"x": rows, "labels": np.random.default_rng(0).permutation(labels)}
    assert "Wrong preprocessing" in missed(tmp_path, "score is near chance", model, ROWS, eval=shuffled)
    gated(tmp_path, model, ROWS, eval=shuffled, eval__score="none")


def test_text_of_unknown_tokens_meets_no_gate(tmp_path):
    words = ["[PAD]", "[UNK]", *(f"w{number}" for number in range(38))]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(zip(words, range(40), strict=True)), "[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    numbers = np.random.default_rng(0).integers(38, size=(400, 6))
    known, foreign = ([" ".join(f"{letter}{number}" for number in row) for row in numbers] for letter in "wz")
    settings = dict(data__tokenizer=str(tmp_path / "tokenizer.json"), eval__score="none")
    gated(tmp_path / "out", transformer(), known, **settings)
    missed(tmp_path / "out", "100% .* are unknown to the tokenizer", transformer(), foreign, **settings)


def test_without_an_accuracy_gate_the_run_ends_and_the_report_claims_nothing(tmp_path, caplog):
    result = quantmill.quantize(mlp(), ROWS * 0, gate__max_size_mb=1, output_dir=tmp_path, **QUICK)
    assert "cannot be verified" in result.warnings[0] and caplog.text.count("cannot be verified") == 1
    assert ">Accuracy could not be verified</h1>" in (tmp_path / "report.html").read_text(encoding="utf-8")
