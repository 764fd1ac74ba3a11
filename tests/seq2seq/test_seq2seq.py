"""An encoder and a decoder as one job, checked on the written folder."""

import json

import numpy as np
import onnx
import pytest
import sacrebleu
from onnx import numpy_helper

import quantmill
from quantmill.errors import InputError
from quantmill.graph.io.model_folder import open_folder
from quantmill.usage.generation import Generator
from tests.seq2seq.models import WORDS, sentences, write_export

FAST = dict(search__floor_db=None)


def written_by(folder, texts):
    generator = Generator(open_folder(str(folder)))
    feeds = ({"input_ids": np.array([[WORDS.index(word) for word in text.split()]])} for text in texts)
    return [generator(feed)["text"][0] for feed in feeds]


def integer_weights(file):
    tensors = onnx.load(file).graph.initializer
    return {
        numpy_helper.to_array(item).tobytes() for item in tensors if item.data_type == item.INT8 and len(item.dims) == 2
    }


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    folder = tmp_path_factory.mktemp("split")
    source, texts = write_export(folder / "model", "split"), sentences(24, seed=1)
    references = [" ".join(text.split()[:-2]) for text in written_by(source, texts)]
    (folder / "eval.tsv").write_text(
        "target\tsource\n" + "\n".join(map("\t".join, zip(references, texts, strict=True)))
    )
    result = quantmill.quantize(source, sentences(48), eval=folder / "eval.tsv", output_dir=folder / "out", **FAST)
    return result, source, texts, references


def test_the_scores_are_those_of_the_written_folder(split):
    result, source, texts, references = split
    before, after = written_by(source, texts), written_by(result.output_dir, texts)
    assert len(set(before)) > 12 and (result.score_name, result.score_sign) == ("chrF", 1)
    for name, (answers, truths) in {
        "float_score": (before, references),
        "score": (after, references),
        "agreement": (after, before),
    }.items():
        assert result.metrics[name] == pytest.approx(sacrebleu.corpus_chrf(answers, [truths]).score)
    assert result.metrics["sqnr_db"] > 20 and result.metrics["speedup"] > 0


def test_weights_that_the_files_share_have_one_encoding_also_after_smoothing(split):
    result, *_ = split
    folder = result.model_path.parent
    first, cached, encoder = (
        integer_weights(folder / f"{name}_model.onnx") for name in ("decoder", "decoder_with_past", "encoder")
    )
    assert (len(first), len(cached), len(first & encoder)) == (11, 9, 1) and cached < first
    assert "smoothing +" in (folder / "report.html").read_text() and result.metrics["cached_step_sqnr_db"] > 25


def test_the_plan_of_the_encoder_is_read_back(split):
    plan = split[0].plan
    assert [operation.node.op_type for operation in plan.operations.values()] == ["Gather", "MatMul", "MatMul"]
    with pytest.raises(InputError, match="for reading and simulating"):
        quantmill.export(plan, ["bam"])


@pytest.mark.parametrize("layout", ["merged", "uncached"])
def test_the_output_mirrors_the_source(layout, split, tmp_path):
    source, texts = write_export(tmp_path / "model", layout), sentences(8, seed=1)
    assert written_by(source, texts) == written_by(split[1], texts)
    result = quantmill.quantize(
        source, sentences(24), eval=texts, output_dir=(out := tmp_path / "out"), refine="gptq", **FAST
    )
    assert {file.relative_to(source) for file in source.rglob("*")} < {file.relative_to(out) for file in out.rglob("*")}
    assert result.output_dir == str(out) and "score" not in result.metrics
    assert result.metrics["agreement"] == pytest.approx(
        sacrebleu.corpus_chrf(written_by(out, texts), [written_by(source, texts)]).score
    )
    if layout == "merged":
        onnx.checker.check_model(merged := out / "onnx" / "decoder_model_merged.onnx")
        stored = [item for item in onnx.load(merged).graph.initializer if item.data_type == item.INT8 and item.dims[1:]]
        assert len(stored) == len(integer_weights(merged)) == 11


def test_without_labels_the_gate_is_on_the_agreement(split, tmp_path):
    with pytest.raises(quantmill.GateError, match="the drop in agreement is") as missed:
        quantmill.quantize(
            split[1],
            sentences(24),
            eval=sentences(8, 1),
            output_dir=tmp_path,
            precision="w2",
            refine="none",
            gate__max_drop=1,
        )
    assert missed.value.result.metrics["agreement"] < 80
    assert "The texts that changed most" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_the_search_raises_layers_until_the_texts_agree(split, tmp_path):
    given = dict(eval=sentences(16, 1), precision="w4a8", refine="none")
    plain = quantmill.quantize(split[1], sentences(32), output_dir=tmp_path / "plain", **given)
    searched = quantmill.quantize(
        split[1], sentences(32), output_dir=tmp_path / "out", search="auto", gate__max_drop=30, **given
    )
    assert plain.metrics["agreement"] < 70 <= searched.metrics["agreement"]
    assert searched.metrics["first_step_changed_layers"] > 0 and not [
        text for text in searched.warnings if "encoding" in text
    ]


def test_an_override_reaches_the_cached_steps_and_an_own_score_gets_the_texts(split, tmp_path):
    def words(outputs, labels):
        return [len(text.split()) for text in outputs["text"]]

    given = dict(overrides=[{"name": "U", "precision": "float"}], eval__score=words, refine="none", **FAST)
    result = quantmill.quantize(split[1], sentences(16), eval=(texts := sentences(4, 1)), output_dir=tmp_path, **given)
    assert result.metrics["score"] == np.mean([len(text.split()) for text in written_by(tmp_path, texts)])
    assert len(integer_weights(tmp_path / "decoder_with_past_model.onnx")) == 8


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"train": "lsq"}, "train=lsq is not available"),
        ({"eval__score": "map"}, "eval.score=map is not available"),
        ({"search": "auto", "gate__max_size_mb": 1}, "meets gate.max_drop"),
        ({"overrides": [{"name": "absent"}]}, "matches no op of the encoder"),
    ],
)
def test_what_cannot_apply_is_refused(given, message, split, tmp_path):
    with pytest.raises(InputError, match=message):
        quantmill.quantize(split[1], sentences(8), output_dir=tmp_path, **given)


def test_neither_the_source_nor_a_users_file_is_replaced(split, tmp_path):
    with pytest.raises(InputError, match="would overwrite the float model"):
        quantmill.quantize(split[1], sentences(8), output_dir=split[1])
    (tmp_path / "config.json").write_text(json.dumps({"mine": True}))
    with pytest.raises(InputError, match=r"holds config\.json"):
        quantmill.quantize(split[1], sentences(8), output_dir=tmp_path)


def test_float16_texts_are_scored_with_every_result_rounded(tmp_path):
    source = write_export(tmp_path / "model", "merged")
    result = quantmill.quantize(
        source, sentences(16), eval=sentences(4, 1), output_dir=tmp_path / "out", precision="fp16"
    )
    assert (
        result.metrics["size_ratio"] > 1.5 and 40 < result.metrics["sqnr_db"] < result.metrics["first_step_sqnr_db"] + 6
    )
