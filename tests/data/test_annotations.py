"""Boxes, transcripts and queries, wherever data sets keep them."""

import json

import numpy as np
import pytest
import soundfile
from PIL import Image

from quantmill.data import open_data
from quantmill.data.published import Published
from quantmill.errors import InputError
from quantmill.settings import DataSettings, EvalSettings
from tests.data.builders import model, opened, spec, text_model, word_list
from tests.support.tasks import draw_squares, write_coco, write_yolo

PHOTOS = model(spec("x", "n", 3, 64, 64))


def corners_of(split):
    source = split.fit.source
    return {source.name(at): source.annotation(at).corners.round(3).tolist() for at in range(len(source))}


@pytest.mark.parametrize(
    "place", ["images/val/_annotations.coco.json", "images/val.json", "annotations/instances_val2017.json"]
)
def test_coco_json_is_found_and_that_of_another_split_is_not(place, tmp_path):
    drawn = draw_squares(tmp_path / "images/val", 3)
    (tmp_path / "annotations").mkdir()
    write_coco(tmp_path / "images/instances_train.json", dict.fromkeys(drawn, ((7, 1, 1),)))
    write_coco(tmp_path / place, drawn)
    expected = {name: [[x, y, x + 16, y + 16] for _, x, y in squares] for name, squares in drawn.items()}
    assert corners_of(opened(PHOTOS, tmp_path / "images/val")) == expected


def test_yolo_outlines_and_empty_photos_are_read_on_the_upright_photo(tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    for name in "ab":
        Image.new("RGB", (100, 50), name == "a" and 9).save(tmp_path / f"{name}.jpg", exif=exif)
    (tmp_path / "a.txt").write_bytes(b"\xef\xbb\xbf1 0.5 0.5 0.2 0.4\r\n\r\n0 0.1 0.1 0.3 0.2 0.2 0.6\r\n")
    assert corners_of(opened(PHOTOS, tmp_path)) == {"a.jpg": [[20, 30, 30, 70], [5, 10, 15, 60]], "b.jpg": []}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("labels/0_0.txt", "0 64 48 16 16", "Line 1 of .* is not a box of YOLO's"),
        ("Annotations/0_0.xml", "<annotation/>", "Pascal VOC's XML, which is not read"),
        ("boxes.json", '{"images": [{"file_name": "0_0.png"}], "annotations": [{"bbox": ', "is not COCO's JSON"),
        (
            "boxes.json",
            json.dumps({"images": [dict(id=1, file_name="0_0.png", width=9, height=9)], "annotations": [], "bbox": 0}),
            "9x9",
        ),
    ],
)
def test_labels_that_cannot_be_used_are_named_and_refused_if_given(name, content, message, tmp_path):
    draw_squares(tmp_path / "images", 2)
    (file := tmp_path / name).parent.mkdir(exist_ok=True)
    file.write_text(content)
    with pytest.raises(InputError, match=message) as refusal:
        opened(PHOTOS, tmp_path / "images", labels=str(file if file.suffix == ".json" else file.parent))
    assert f"The labels are not used. {refusal.value}" in opened(PHOTOS, tmp_path / "images").warnings


def test_changed_labels_change_the_digest(tmp_path):
    drawn, digests = draw_squares(tmp_path / "images", 2), set()
    for squares in (drawn, dict.fromkeys(drawn, ((7, 1, 1),))):
        write_yolo(tmp_path / "labels", squares)
        digests.add(opened(PHOTOS, tmp_path / "images").digest)
    assert len(digests) == 2


@pytest.mark.parametrize(
    "files",
    [
        {"wavs/a.txt": "Good day, you\n", "wavs/b.lab": "Bad day"},
        {"wavs/text": "b Bad day\na Good day, you\n"},
        {"wavs/labels.csv": 'file,label\na.wav,"Good day, you"\nb.wav,Bad day\n'},
        {"metadata.csv": 'a|"1" raw|Good day, you\nb|2|Bad day\n'},
        {"validated.tsv": "client\tpath\tsentence\tvotes\nx\ta.wav\tGood day, you\t2\ny\tb.wav\tBad day\t1\n"},
        {"wavs/manifest.jsonl": '{"wav": "/old/a.wav", "text": "Good day, you"}\n{"wav": "b.wav", "text": "Bad day"}'},
    ],
    ids=lambda files: next(iter(files)),
)
def test_transcripts_are_found(files, tmp_path):
    (tmp_path / "wavs").mkdir()
    for name, seconds in (("a", 1), ("b", 2), ("c", 1)):
        soundfile.write(tmp_path / "wavs" / f"{name}.wav", np.zeros(16000 * seconds), 16000)
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    data, interface = DataSettings(path=str(tmp_path / "wavs")), model(spec("x", "n", 24000))
    split = open_data(data, EvalSettings(), interface, 0, published=Published(generates=True))
    assert split.fit.source.annotations.by_index == {0: "Good day, you"} and not split.fit.has_labels
    assert [
        any(part in text for text in split.warnings) for part in ("over 1.5 s: b.wav", "leaves out: c.wav", "skipped")
    ] == [True, True, False]


def test_the_candidates_of_a_query_stay_in_one_part(tmp_path):
    rows = [f"{'very ' * (query + 1)},{'day ' * (at + 1)},{at % 2}" for at in range(4) for query in range(16)]
    (tmp_path / "pairs.csv").write_text("\n".join(["query,passage,relevance", *rows]))
    split = opened(text_model(spec("logits", "n", 1)), tmp_path / "pairs.csv", tokenizer=word_list(tmp_path))
    queries = [{*(part.indices % 16).tolist()} for part in (split.fit, split.select, split.verify)]
    assert [len(each) for each in queries] == [12, 2, 2] and len(set.union(*queries)) == 16


def test_references_must_match_the_texts_line_for_line(tmp_path):
    (tmp_path / "in.txt").write_text("good day\nbad day\n")
    (tmp_path / "out.txt").write_text("one\n")
    data = DataSettings(path=str(tmp_path / "in.txt"), labels=str(tmp_path / "out.txt"), tokenizer=word_list(tmp_path))
    with pytest.raises(InputError, match=r"has 1 line of text, and .* has 2"):
        open_data(data, EvalSettings(), text_model(), 0, published=Published(generates=True))


@pytest.mark.parametrize(("photos", "is_found"), [("shelves", True), ("calib", False)])
def test_labels_beside_a_folder_of_any_name_are_found_unless_it_is_a_split(photos, is_found, tmp_path):
    write_yolo(tmp_path / "labels", draw_squares(tmp_path / photos, 2))
    assert (opened(PHOTOS, tmp_path / photos).fit.source.annotations is not None) == is_found
