"""Columns and classes mean the same in every table of a run, or the run asks which is meant."""

import pandas
import pytest

from quantmill.errors import InputError
from quantmill.settings import EvalSettings
from tests.data.builders import gathered, in_order, labels_of, model, opened, spec, text_model, word_list

CLASSIFIER = model(spec("x", "n", 2), outputs=[spec("y", "n", 3)])
REGRESSOR = model(spec("x", "n", 2), outputs=[spec("y", "n", 1)])


def table(folder, content, name="a.csv"):
    (folder / name).write_text(content.replace("/", "\n"))
    return folder / name


def both(folder, data, evaluation, interface=CLASSIFIER, **settings):
    evaluation = EvalSettings(path=str(table(folder, evaluation, "eval.csv")))
    return opened(interface, table(folder, data), evaluation=evaluation, **settings)


@pytest.mark.parametrize(
    "content",
    [
        "age,score,churn/40,354,1/53,486,2",
        "score,age,churn/354,40,1/486,53,2",
        "churn,age,score/1,40,354/2,53,486",
        "age,class,churn/40,3,1/53,1,2",
    ],
)
def test_a_feature_that_is_named_like_a_label_is_not_guessed_at(tmp_path, content):
    with pytest.raises(InputError, match=r"or 'churn' the label .* data\.label_column"):
        opened(CLASSIFIER, table(tmp_path, content))
    assert labels_of(in_order(CLASSIFIER, tmp_path / "a.csv", label_column="churn")) == [1, 2]


@pytest.mark.parametrize(
    ("content", "interface", "is_doubtful"),
    [
        ("a,label,b/0,2,1/1,0,1", CLASSIFIER, False),
        ("a,b,class/0,1,2/1,1,0", CLASSIFIER, False),
        ("score,b,target/0,1,2/1,1,0", CLASSIFIER, False),
        ("class,pixel1,pixel2/2,0,1/0,1,1", CLASSIFIER, False),
        ("sex,age,score/0,1,2.5/1,1,0", REGRESSOR, False),
        ("class,sex,weight/2,0,1.5/0,1,1", CLASSIFIER, True),
    ],
)
def test_a_label_in_a_usual_place_needs_no_setting(tmp_path, content, interface, is_doubtful):
    samples = opened(interface, table(tmp_path, content)).fit
    assert sorted(gathered(samples).astype(int).tolist()) == [[0, 1], [1, 1]]
    assert ["data.label_column" in warning for warning in samples.source.warnings] == [True] * is_doubtful


def test_a_feature_that_is_named_like_a_row_number_is_not_dropped(tmp_path):
    with pytest.raises(InputError, match=r"'index' .* data\.columns"):
        opened(CLASSIFIER, table(tmp_path, "index,age,churn/0.25,40,1/0.5,53,2"))


def test_a_column_of_words_is_named_as_skipped(tmp_path):
    (warning,) = opened(CLASSIFIER, table(tmp_path, "a,b,species/1,2,cat/3,4,dog")).fit.source.warnings
    assert "1 column" in warning and "'species'" in warning


def test_a_second_candidate_for_a_texts_label_is_named(tmp_path):
    path = table(tmp_path, "text,category,sentiment/a film,1,0/bad day,0,1")
    (warning,) = in_order(text_model(), path, tokenizer=word_list(tmp_path)).source.warnings
    assert "'category' is taken for the label, and not 'sentiment'" in warning


@pytest.mark.parametrize(
    ("data", "evaluation", "settings"),
    [
        ("a,b,label/5,6,0", "B,A,label/2,1,2/4,3,0", {}),
        ("a,b/5,6", "label,b,extra,a/2,2,9,1/0,4,9,3", {}),
        ("a,b,truth/5,6,0", "truth,b,a/2,2,1/0,4,3", {"columns": [1, 2], "label_column": 3}),
        ("a,b,label/5,6,0", "1,2,2/3,4,0", {"label_column": 3}),
    ],
)
def test_evaluation_columns_are_matched_by_name(tmp_path, data, evaluation, settings):
    split = both(tmp_path, data, evaluation, **settings)
    assert (gathered(split.verify).tolist(), labels_of(split.verify)) == ([[1, 2], [3, 4]], [2, 0])
    assert not any("position" in warning for warning in split.warnings)


def test_other_names_go_by_position_unless_one_has_moved(tmp_path):
    split = both(tmp_path, "a,b/5,6", "c,d/1,2")
    assert gathered(split.verify).tolist() == [[1, 2]]
    assert any("matched by position" in warning for warning in split.warnings)
    with pytest.raises(InputError, match="'b' where the data has 'a'"):
        both(tmp_path, "a,b/5,6", "b,c/1,2")


def test_a_pair_of_texts_is_matched_by_name(tmp_path):
    data, evaluation = "question,answer/a film,bad day", "answer,question/bad day,a film"
    split = both(tmp_path, data, evaluation, text_model(spec("logits", "n", 2)), tokenizer=word_list(tmp_path))
    assert gathered(split.verify, "input_ids").tolist() == [[2, 5, 8, 3, 7, 10, 3]]


def test_data_frames_are_matched_by_name():
    frame = pandas.DataFrame({"a": [1.0, 3.0], "b": [2.0, 4.0]})
    split = opened(CLASSIFIER, source=frame, eval_source=frame[["b", "a"]])
    assert gathered(split.verify).tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("names", "labels", "is_doubtful"),
    [
        (["Positive", "negative", "positive", "positive"], [1, 0, 1, 1], False),
        (["negative", "Negative", "Positive", "Negative"], [0, 0, 1, 0], False),
        (["yes.", "no", "\uff59\uff45\uff53", "yes"], [1, 0, 1, 1], False),
        (["Zebra", "ant", "Zebra"], [0, 1, 0], False),
        (["zebra", "ant", "Zebra", "Zebra"], [0, 1, 0, 0], True),
        (["caf\u00e9 noir", "bar", "cafe\u0301\u00a0noir"], [1, 0, 1], False),
    ],
)
def test_a_stray_spelling_does_not_renumber_the_classes(tmp_path, names, labels, is_doubtful):
    (tmp_path / "a.csv").write_text("a,b,label\n" + "".join(f"1,2,{name}\n" for name in names), encoding="utf-8")
    samples = in_order(CLASSIFIER, tmp_path / "a.csv")
    assert (labels_of(samples), bool(samples.source.warnings)) == (labels, is_doubtful)


def test_classes_that_two_tables_number_differently_are_named(tmp_path):
    split = both(tmp_path, "a,b,label/1,2,no/3,4,yes", "a,b,label/5,6,no/7,8,Yes")
    assert any("numbered no, yes in the data, but Yes, no" in warning for warning in split.warnings)
