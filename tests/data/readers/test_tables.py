"""A table as people save it gives the same samples as a clean one, or a message that names the cause."""

import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from quantmill.data.io import spill, text_file
from quantmill.errors import InputError
from quantmill.metrics import make_scorer
from quantmill.settings import EvalSettings
from tests.data.builders import gathered, in_order, labels_of, model, opened, spec, text_model, word_list

FEATURES = model(spec("x", "n", 2))
CLASSIFIER = text_model(spec("logits", "n", 2))
NUMBERS = "width,height,label\n1.5,-2,1\n0.125,1200.5,0\n7,3,2\n"
VALUES = [[1.5, -2], [0.125, 1200.5], [7, 3]]
TEXTS = "text,label\na good film,1\nbad café,0\na day,1\n"
TOKENS = [[2, 5, 6, 8, 3], [2, 7, 9, 3, 0], [2, 5, 10, 3, 0]]
FILES = "file,label\na.png,3\nb c.png,1\nd.png,0\n"


def each_line(change):
    return lambda text: "".join(change(line) + "\n" for line in text.splitlines())


def header(change):
    return lambda text: change(text.partition("\n")[0]) + "\n" + text.partition("\n")[2]


SAVED = {
    "clean": lambda text: text,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 unmarked": lambda text: text.encode("utf-16-le"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "no last newline": str.rstrip,
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "sep line": lambda text: "sep=;\n" + text.replace(",", ";"),
    "blank rows": lambda text: "\n" + text.replace("\n", "\n\n,\n"),
    "title": lambda text: "Labels\nExported on Monday\n\n" + text,
    "padded title": lambda text: "My samples,,\n" + text,
    "total": lambda text: text + "Total,4\n",
    "fence": lambda text: f"```csv\n{text}```\n",
    "capitals": header(str.upper),
    "header twice": lambda text: text + text.partition("\n")[0],
    "spaces": lambda text: text.replace(",", " , "),
    "quoted": each_line(lambda line: '"' + line.replace(",", '","') + '"'),
    "trailing delimiter": each_line(lambda line: line + ","),
    "remarks": lambda text: each_line(lambda line: line + ",ok")(text).replace("ok", "Remarks", 1),
    "row numbers": lambda text: "".join(f"{n - 1 if n else ''},{line}\n" for n, line in enumerate(text.splitlines())),
    "wide digits": lambda text: text.replace("1", "\uff11"),
}


def written(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.fixture
def photos(tmp_path):
    for shade, name in enumerate(["a", "b c", "d"]):
        Image.new("L", (1, 1), shade).save(tmp_path / f"{name}.png")

    def read(content, **settings):
        written(tmp_path / "labels.csv", content)
        return in_order(model(spec("x", "n", 1, 1, 1, dtype="uint8")), tmp_path, **settings)

    return read


@pytest.mark.parametrize("variant", SAVED)
def test_numbers_as_people_save_them(tmp_path, variant):
    samples = in_order(FEATURES, written(tmp_path / "a.csv", SAVED[variant](NUMBERS)))
    assert (gathered(samples).tolist(), labels_of(samples)) == (VALUES, [1, 0, 2])


@pytest.mark.parametrize("variant", SAVED)
def test_text_as_people_save_it(tmp_path, variant):
    samples = in_order(CLASSIFIER, written(tmp_path / "a.csv", SAVED[variant](TEXTS)), tokenizer=word_list(tmp_path))
    assert (gathered(samples, "input_ids").tolist(), labels_of(samples)) == (TOKENS, [1, 0, 1])


@pytest.mark.parametrize("variant", SAVED)
def test_labels_as_people_save_them(photos, variant):
    samples = photos(SAVED[variant](FILES))
    assert (gathered(samples).ravel().tolist(), labels_of(samples)) == ([0, 1, 2], [3, 1, 0])
    assert samples.source.warnings == []


@pytest.mark.parametrize("variant", ["byte-order mark", "utf-16", "windows-1252", "crlf", "cr", "no last newline"])
def test_plain_text_and_json_lines_as_people_save_them(tmp_path, variant):
    lines = ["a good film", "", "bad café", "a day"]
    records = [line and json.dumps({"Text": line}, ensure_ascii=False) for line in lines]
    for name, rows in (("a.txt", lines), ("a.jsonl", records)):
        path = written(tmp_path / name, SAVED[variant]("\n".join(rows) + "\n"))
        assert gathered(in_order(CLASSIFIER, path, tokenizer=word_list(tmp_path)), "input_ids").tolist() == TOKENS


@pytest.mark.parametrize(
    ("content", "settings"),
    [
        ("w;h\n1,5;-2\n0,125;1.200,5\n7;3\n", {}),
        ("1,5;\u22122\n0,125;1\u00a0200,5\n7;3\n", {}),
        ('w,h\n1.5,-2\n1.25e-1,"1,200.5"\n7,3\n', {}),
        ("Measurements\n1.5,-2\n0.125,1200.5\n7,3\n", {}),
        (",0,1\n0,1.5,-2\n1,0.125,1200.5\n2,7,3\n", {}),
        ("  1.5   -2\n0.125 1200.5\n7 3\n", {}),
        ("# Two measurements a row\n# w h\n1,5 -2\n0,125 1200,5\n7 3\n# end\n", {"columns": ["w", "h"]}),
        ("0,1.5,-2\n1,0.125,1200.5\n1,7,3\n", {"label_column": 1}),
        ("h,other,Full Width\n-2,9,1.5\n1200.5,9,0.125\n3,9,7\n", {"columns": ["full_width", "h"]}),
    ],
)
def test_other_spellings_of_a_table_of_numbers(tmp_path, content, settings):
    assert gathered(in_order(FEATURES, written(tmp_path / "a.csv", content), **settings)).tolist() == VALUES


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "w;h\n1,234;5\n", "'1,234' in column 'w' on line 2 .* decimals or thousands"),
        ("a.csv", "w,h\n1,2\n3,n/a\n4,5\n", "'n/a' in column 'h' on line 3"),
        ("a.csv", "w,h\n1,2\n3,nan\n4,5\n", "'nan' in column 'h' on line 3"),
        ("a.csv", "1,\n3,4\n5,6\n7,8\n", "nothing in column '2' on line 1"),
        ("a.csv", "w,h\n1,2\n3,4,5\n6,7\n", "Line 3 .* has 3 cells where the table has 2"),
        ("a.csv", 'w,h\n1,2\n"3,4\n5,6\n', "Line 3 .* quotation mark"),
        ("a.csv", "1,2,0\n3,4,1\n", r"3 columns of features .* data\.label_column"),
        ("a.txt", "1 2\n3 nan\n4 5\n", "'nan' in column '2' on line 2"),
        ("a.csv", "", "is empty"),
        ("a.csv", "width,label\n", "no samples"),
        ("a.csv", b"PK\x03\x04....", "workbook"),
        ("a.jsonl", '{"x": [1, 2]}\n{"x": [1,\n', "Line 2 .* is not JSON"),
        ("a.jsonl", '{"x": [1, 2]}\n{"x": [1, NaN]}\n', "NaN"),
        ("a.parquet", "w,h\n", "not a Parquet file"),
    ],
)
def test_a_bad_table_is_refused_with_the_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        opened(FEATURES, written(tmp_path / name, content))


@pytest.mark.parametrize("options", [{}, {"fmt": "%9.3f"}, {"header": "w h"}, {"header": "w,h", "delimiter": ","}])
def test_what_numpy_savetxt_writes(tmp_path, options):
    np.savetxt(tmp_path / "a.txt", VALUES, **options)
    columns = ["w", "h"] if "header" in options else None
    assert gathered(in_order(FEATURES, tmp_path / "a.txt", columns=columns)).tolist() == VALUES


def test_spaces_between_groups_of_digits_do_not_make_columns(tmp_path):
    path = written(tmp_path / "a.csv", "1 200\n13 500\n7\n")
    assert gathered(in_order(model(spec("x", "n", 1)), path)).tolist() == [[1200], [13500], [7]]


def test_limits_on_a_line_and_on_unpacked_size(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="line of over"):
        opened(FEATURES, written(tmp_path / "a.csv", "1" * text_file.MAX_LINE_LENGTH))
    pyarrow.parquet.write_table(pyarrow.table({"w": np.arange(999.0), "h": np.arange(999.0)}), tmp_path / "a.parquet")
    monkeypatch.setattr(spill, "MAX_BYTES", 1000)
    with pytest.raises(InputError, match="above the limit"):
        opened(FEATURES, tmp_path / "a.parquet")


@pytest.mark.parametrize("columns", [{"x": VALUES}, {"w": [1.5, 0.125, 7], "h": [-2, 1200.5, 3]}])
def test_parquet_and_json_lines(tmp_path, columns):
    table = pyarrow.table(columns | {"label": ["dog", "cat", "Dog"]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    written(tmp_path / "a.jsonl", "\n".join(map(json.dumps, table.to_pylist())))
    for name in ("a.parquet", "a.jsonl"):
        samples = in_order(FEATURES, tmp_path / name)
        assert (gathered(samples).tolist(), labels_of(samples)) == (VALUES, [1, 0, 1])


def test_columns_named_after_several_inputs_in_a_folder_of_shards(tmp_path):
    written(tmp_path / "0.csv", "Age,size\n30,1.5\n")
    written(tmp_path / "1.csv", "size;age\n2.5;41\n")
    (batch,) = in_order(model(spec("size", "n", 1), spec("age", "n", dtype="int64")), tmp_path).batches()
    assert {name: value.tolist() for name, value in batch.inputs.items()} == {"size": [[1.5], [2.5]], "age": [30, 41]}


def test_quotation_marks_in_a_raw_tsv_are_text(tmp_path):
    path = written(tmp_path / "a.tsv", 'sentence\tlabel\n" a film\t1\nbad "\t0\n')
    samples = in_order(CLASSIFIER, path, tokenizer=word_list(tmp_path))
    assert gathered(samples, "input_ids").tolist() == [[2, 13, 5, 8, 3], [2, 7, 13, 3, 0]]


@pytest.mark.parametrize(
    ("content", "labels"),
    [
        ("text\na film, a day\nbad, bad day\n", None),
        ("Review,Stars\na film,4\nbad day,1\n", [4, 1]),
        ("a film,positive\nbad day,negative\n", [1, 0]),
        ("a film,a day,\nbad day,a film,1.5\n", None),
    ],
)
def test_text_columns_are_found_without_losing_a_row(tmp_path, content, labels):
    samples = in_order(CLASSIFIER, written(tmp_path / "a.csv", content), tokenizer=word_list(tmp_path))
    assert (len(samples), labels_of(samples) if samples.has_labels else None) == (2, labels)


@pytest.mark.parametrize(
    "content",
    [
        "a.png,3\nb c.png,1\nd.png,0\n",
        "class,Bild\n0,D.PNG\n3,.\\val\\a.png\n1,b\u00a0c\n",
        "id,breed\na,3.0\nb c,1.0\nd,0.0\n",
    ],
)
def test_labels_find_their_files(photos, content):
    assert labels_of(photos(content)) == [3, 1, 0]


def test_files_and_rows_without_a_partner_are_reported(photos):
    samples = photos("file,label\na.png,3\nz.png,1\nd.png,0\n")
    assert (gathered(samples).ravel().tolist(), labels_of(samples)) == ([0, 2], [3, 0])
    assert "'z.png' on line 3" in samples.source.warnings[0]
    assert "Left out 1 file" in samples.source.warnings[1] and ": b c.png." in samples.source.warnings[1]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (FILES.replace("1", ""), "line 3"),
        (FILES.replace("1", "n/a"), "'n/a'"),
        (FILES + "a.png,4\n", "second label"),
        ("file,x,y\na.png,1,2\n", "data.label_column"),
        ("file,label\n", "lists none"),
    ],
)
def test_unusable_labels_are_dropped_with_the_reason(photos, content, reason):
    samples = photos(content)
    assert (len(samples), samples.has_labels) == (3, False)
    assert reason in samples.source.warnings[0]


def test_names_are_not_scored_against_a_model_with_other_classes(photos):
    samples = photos("file,label\na.png,cat\nb c.png,dog\nd.png,cat\n")
    assert make_scorer(EvalSettings(), samples, samples.interface) is None
    assert make_scorer(EvalSettings(), samples, model(*samples.interface.inputs, outputs=[spec("y", "n", 2)]))
