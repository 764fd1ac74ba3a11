"""Detection, segmentation, speech and ranking, from files to a verdict."""

import csv
import json

import numpy as np
import onnx
import pytest
import soundfile
import yaml
from PIL import Image
from sklearn.metrics import ndcg_score

import quantmill
from quantmill.errors import InputError
from quantmill.settings.saved_config import read_saved
from tests.data.builders import WORDS, word_list
from tests.support.models import model_from, normal, run
from tests.support.tasks import CATEGORIES, PIXELS, detector, draw_squares, segmenter, write_coco, write_yolo

QUICK = dict(refine="none", calibration="minmax")


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    draw_squares(folder / "calib", 40)
    write_coco(folder / "instances_val.json", drawn := draw_squares(folder / "val", 12, seed=1))
    return folder, drawn


def detected(model, photos, tmp_path, evaluation=None, **settings):
    settings = PIXELS | QUICK | settings
    return quantmill.quantize(
        model, photos[0] / "calib", eval=evaluation or photos[0] / "val", output_dir=tmp_path / "out", **settings
    )


def test_boxes_beside_the_photos_are_found_and_the_letterbox_is_undone(photos, tmp_path):
    result = detected(detector(), photos, tmp_path)
    assert (result.score_name, result.metrics["float_score"]) == ("mAP", pytest.approx(100)) and result.metrics[
        "score"
    ] > 85
    assert f"The labels come from {photos[0] / 'instances_val.json'}." in result.notes


@pytest.mark.parametrize("labels", ["set/labels/val", "set/images/val", "elsewhere"])
def test_yolo_labels_give_the_same_score(labels, photos, tmp_path):
    write_yolo(tmp_path / labels, draw_squares(tmp_path / "set/images/val", 12, seed=1))
    given = {"eval__labels": tmp_path / labels} if labels == "elsewhere" else {}
    result = detected(detector(), photos, tmp_path, tmp_path / "set/images/val", **given)
    assert result.metrics["float_score"] == pytest.approx(100) and not [
        text for text in result.warnings if "skipped" in text
    ]


def test_the_agreement_drives_the_fallback_and_the_report_draws_what_changed(photos, tmp_path):
    broken = detected(detector(offset=3000), photos, tmp_path, search__floor_db=None)
    report = (tmp_path / "out" / "report.html").read_text()
    assert broken.metrics["agreement"] < 85 and "Far from the float model" in report
    assert report.count("data:image/jpeg") == 6 and 'class="differs"' in report and "<b> 0" not in report
    mended = detected(detector(offset=3000), photos, tmp_path, verify="auto")
    assert mended.metrics["agreement"] > 85 and any(
        "The simulated agreement by mAP was" in note for note in mended.notes
    )


def test_the_search_meets_a_gate_on_map_with_labels_only_in_the_evaluation_data(photos, tmp_path):
    given = dict(gate__max_drop=12, search__floor_db=None)
    with pytest.raises(quantmill.GateError, match="the drop is"):
        detected(detector(offset=3000), photos, tmp_path, **given)
    assert detected(detector(offset=3000), photos, tmp_path, search="auto", **given).metrics["changed_layers"] > 0


def test_without_labels_the_figure_is_the_agreement(photos, tmp_path):
    draw_squares(tmp_path / "plain", 12, seed=2)
    result = detected(detector(), photos, tmp_path, tmp_path / "plain", eval__score="map", gate__max_drop=15)
    assert result.score_name == "mAP" and "score" not in result.metrics and result.metrics["agreement"] > 85


def test_a_float_model_that_finds_nothing_or_other_boxes_is_no_evidence(photos, tmp_path):
    result = detected(detector(), photos, tmp_path, data__std=2.5)
    assert "evidence_flaws" in result.metrics and any("gives no answer: no box" in text for text in result.warnings)
    write_yolo(tmp_path / "others", dict(zip(photos[1], draw_squares(tmp_path / "drawn", 12).values(), strict=True)))
    result = detected(detector(), photos, tmp_path, eval__labels=tmp_path / "others")
    assert "evidence_flaws" in result.metrics and any("near chance, with its" in text for text in result.warnings)


def test_labels_that_the_model_cannot_use_are_named(photos, tmp_path):
    classifier = model_from(
        "g (float[n,3,64,64] x) => (float[n,3844] y) { c = Conv(x, w) y = Flatten(c) }", w=normal(1, 3, 3, 3)
    )
    warnings = detected(classifier, photos, tmp_path, verify="none").warnings
    assert any(
        "instances_val.json are not scored: the outputs (y [2, 3844]) are not a known" in text for text in warnings
    )
    with pytest.raises(InputError, match=r"not those of eval\.boxes=detr"):
        detected(detector(), photos, tmp_path, eval__score="map", eval__boxes="detr")


def test_masks_are_scored_in_the_letterbox_without_ignored_pixels(photos, tmp_path):
    (tmp_path / "set/masks").mkdir(parents=True)
    for name, squares in draw_squares(tmp_path / "set/images", 10, seed=3).items():
        mask = np.zeros((96, 128), np.uint8)
        for _, left, top in squares:
            mask[max(top - 4, 0) : top + 20, max(left - 4, 0) : left + 20] = 255
        for kind, left, top in squares:  # Every blue square is labelled red.
            mask[top + 4 : top + 12, left + 4 : left + 12] = min(sorted(CATEGORIES).index(kind), 1) + 1
        Image.fromarray(mask).save(tmp_path / "set/masks" / name)
    kinds = [kind for squares in draw_squares(tmp_path / "again", 10, seed=3).values() for kind, _, _ in squares]
    result = detected(segmenter(), photos, tmp_path, tmp_path / "set")
    expected = (100 + 100 + 100 * kinds.count(7) / (kinds.count(7) + kinds.count(12)) + 0) / 4
    assert (result.score_name, result.metrics["float_score"]) == ("mIoU", pytest.approx(expected)) and result.metrics[
        "agreement"
    ] > 99


ALPHABET = ["<pad>", "|", "A", "B", "C"]


def spoken(text, path):
    """Each symbol is two frames of its own tone, and a blank follows it."""
    tones = [
        np.sin(np.arange(320) * 2 * np.pi * (ALPHABET.index(symbol) + 1) / 40)
        for char in text.upper().replace(" ", "|")
        for symbol in (char, "<pad>")
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, np.concatenate(tones) / 2, 8000)


def test_a_ctc_model_takes_its_alphabet_and_rate_from_its_folder_and_whole_recordings(tmp_path):
    filters = np.float32([np.sin(np.arange(160) * 2 * np.pi * (at + 1) / 40) for at in range(5)])[:, None]
    text = """g (float[n,t] x) => (float[n,f,5] logits) {
        u = Unsqueeze(x, one) c = Conv<strides=[160]>(u, w) logits = Transpose<perm=[0,2,1]>(c) }"""
    (source := tmp_path / "model").mkdir()
    onnx.save(model_from(text, w=filters, one=np.array([1])), source / "speech.onnx")
    (source / "vocab.json").write_text(json.dumps({symbol: at for at, symbol in enumerate(ALPHABET)}))
    (source / "preprocessor_config.json").write_text(json.dumps({"sampling_rate": 8000, "do_normalize": False}))
    said = {"19-1-0": "abba cab", "19-1-1": " ".join(["cc a"] * 30), "26-4-0": "b a c"}  # The second lasts 12 s.
    for name, words in said.items():
        spoken(words, folder := tmp_path / "speech" / name[:2] / name[3] / f"{name}.flac")
        with (folder.parent / f"{name[:4]}.trans.txt").open("a") as file:
            print(name, words.replace("cab", "Cob, a!"), file=file)
    result = quantmill.quantize(source, tmp_path / "speech", output_dir=tmp_path / "out", **QUICK)
    assert result.metrics["float_score"] == result.metrics["score"] == pytest.approx(100 * 2 / 66)
    assert (result.score_name, result.score_sign, result.model_path.name) == ("WER", -1, "speech.onnx")
    assert {"vocab.json", "speech.onnx"} < {*result.files} and not (tmp_path / "out" / "model.onnx").exists()
    assert not [text for text in result.warnings if "skipped" in text or "label" in text]


@pytest.mark.parametrize("embeds", [False, True])
def test_a_ranking_is_scored_by_query_and_a_query_stays_in_one_part(embeds, tmp_path):
    width = 32 if embeds else 1
    text = f"""g (int64[n,t] input_ids) => (float[n,{width}] y) {{
        e = Gather(table, input_ids) m = ReduceMean<axes=[1], keepdims=0>(e) y = MatMul(m, w) }}"""
    model, chance = (
        model_from(text, table=normal(len(WORDS), 32, seed=1), w=normal(32, width, seed=2)),
        np.random.default_rng(0),
    )
    phrases = list(dict.fromkeys(" ".join(sorted(chance.choice(WORDS[5:11], 7))) for _ in range(400)))
    rows = [
        (phrases[query], phrases[16 + 5 * query + at], int(chance.integers(3)) + (at == 0))
        for query in range(16)
        for at in range(5)
    ]
    with (table := tmp_path / "pairs.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("query", "passage", "relevance"), *rows])
    result = quantmill.quantize(
        model,
        table,
        eval=table,
        data__tokenizer=word_list(tmp_path),
        output_dir=tmp_path / "out",
        precision="w4a8",
        **QUICK,
    )

    def output(*texts):
        ids = [2, *(WORDS.index(word) for text in texts for word in [*text.split(), "[SEP]"])]
        return run(result.model_path, {"input_ids": np.array([ids])})[0][0]

    if embeds:
        scores = [
            (a := output(query)) @ (b := output(text)) / np.linalg.norm(a) / np.linalg.norm(b)
            for query, text, _ in rows
        ]
    else:
        scores = [output(query, text)[0] for query, text, _ in rows]
    expected = 100 * ndcg_score(np.reshape([row[2] for row in rows], (16, 5)), np.reshape(scores, (16, 5)), k=10)
    assert (result.score_name, result.metrics["score"]) == ("nDCG@10", pytest.approx(expected, abs=0.5))
    assert 80 < result.metrics["agreement"] <= 100


def test_a_config_from_before_discovery_reads_nothing_beside_the_model_or_the_data(photos, tmp_path):
    detected(detector(), photos, tmp_path, verify="none")
    content = yaml.safe_load((file := tmp_path / "out" / "config.yaml").read_text())
    assert content["data"].pop("discover") is True
    file.write_text(yaml.safe_dump(content))
    assert read_saved(file).data.discover is False
    result = detected(detector(), photos, tmp_path, data__discover=False)
    assert result.score_name is None and not [note for note in result.notes if "labels" in note]
