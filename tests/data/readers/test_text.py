import json

import numpy as np
import pytest

from quantmill.errors import InputError
from quantmill.metrics import make_scorer
from quantmill.settings import EvalSettings
from tests.data.builders import WORDS, gathered, in_order, labels_of, model, opened, spec, text_model, word_list

CLASSIFIER = spec("logits", "n", 2)
EMBEDDER = spec("last_hidden_state", "n", "t", 4)
PREDICTOR = spec("logits", "n", "t", len(WORDS))


@pytest.fixture
def read(tmp_path):
    def read(name, content, interface, **settings):
        (tmp_path / name).write_text(content)
        return in_order(interface, tmp_path / name, **({"tokenizer": word_list(tmp_path)} | settings))

    return read


@pytest.fixture
def causal(tmp_path):
    """A tokenizer with no special tokens, which keeps a tokenizer.json's own padding to be overruled."""
    vocabulary = {word.replace("[MASK]", "unused"): number for number, word in enumerate(WORDS)}
    padding = {"direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "[PAD]", "strategy": {"Fixed": 9}}
    definition = {
        "version": "1.0",
        "added_tokens": [],
        "padding": padding,
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "[UNK]"},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(definition))
    return str(tmp_path / "tokenizer.json")


def test_lines_are_padded_under_a_mask(read):
    interface = text_model(CLASSIFIER, names=("input_ids", "attention_mask", "token_type_ids", "position_ids"))
    (batch,) = read("a.txt", "A good film\n\nbad\n", interface).batches()
    assert {name: value.tolist() for name, value in batch.inputs.items()} == {
        "input_ids": [[2, 5, 6, 8, 3], [2, 7, 3, 0, 0]],
        "attention_mask": [[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]],
        "token_type_ids": [[0] * 5] * 2,
        "position_ids": [[0, 1, 2, 3, 4], [0, 1, 2, 0, 0]],
    }


def test_without_a_mask_lengths_never_share_a_batch(read):
    samples = read("a.txt", "a film\na day\nbad\n", text_model(CLASSIFIER, names=["ids"]))
    assert [batch.inputs["ids"].shape for batch in samples.batches()] == [(2, 4), (1, 3)]


def test_the_length_is_the_models_or_the_users(read):
    fixed = read("a.txt", "a very good film\nbad\n", text_model(CLASSIFIER, length=4))
    assert gathered(fixed, "input_ids").tolist() == [[2, 5, 14, 3], [2, 7, 3, 0]]
    short, long = (read("a.txt", "a very good film\n", text_model(CLASSIFIER), max_length=n) for n in (3, 9))
    assert gathered(short, "input_ids").tolist() == [[2, 5, 3]]
    assert short.digest != long.digest


def test_a_classifier_reads_a_pair_together(read):
    interface = text_model(CLASSIFIER, names=("input_ids", "token_type_ids"))
    (batch,) = read("a.csv", "id,premise,hypothesis,label\n7,a film,bad,1\n", interface).batches()
    assert batch.inputs["input_ids"].tolist() == [[2, 5, 8, 3, 7, 3]]
    assert batch.inputs["token_type_ids"].tolist() == [[0, 0, 0, 0, 1, 1]]
    assert batch.labels.tolist() == [1]


def test_an_embedder_reads_a_pair_apart_and_the_split_keeps_it_together(tmp_path):
    (tmp_path / "a.csv").write_text("".join(f"a {'very ' * n}film,a day,{n}.5\n" for n in range(16)))
    split = opened(text_model(EMBEDDER), tmp_path / "a.csv", tokenizer=word_list(tmp_path))
    assert (len(split.fit), len(split.verify)) == (24, 4)
    for part in (split.fit, split.select, split.verify, split.fit.some(7, seed=1)):
        labels = labels_of(part)
        assert labels[::2] == labels[1::2]
        assert all(similarity == pair + 0.5 for similarity, pair in labels)


@pytest.mark.parametrize("batch", ["n", 1, 4])
def test_spearman_pools_real_tokens_only(read, batch):
    interface = text_model(EMBEDDER, batch=batch)
    rows = "good good,good,5\ngood good bad,good,4\ngood bad,good,2\nbad,good good good,3\ngood bad bad,good,1\n"
    samples = read("a.csv", rows, interface, columns=[1, 2])
    table = np.zeros((len(WORDS), 4))
    table[[6, 7, 0]] = [1, 0, 0, 0], [0, 1, 0, 0], [-50, 0, 90, 0]  # good, bad, and padding
    scorer = make_scorer(EvalSettings(), samples, interface)
    for part in samples.batches():
        scorer.update({EMBEDDER.name: table[part.inputs["input_ids"]]}, part)
    # Similarities rank 5, 4, 3, 1, 2 against labels 5, 4, 2, 3, 1: 1 - 6 * 6 / (5 * 24).
    assert (scorer.name, scorer.result()) == ("Spearman", {"score": pytest.approx(70)})


def test_a_language_model_gets_windows_and_an_empty_cache(read, causal):
    interface = model(*text_model().inputs, spec("past_key_values.0.key", "n", 2, "past", 4), outputs=[PREDICTOR])
    (batch,) = read("a.txt", "a good\nfilm , a\n\nbad day\n", interface, tokenizer=causal, max_length=3).batches()
    assert batch.inputs["input_ids"].tolist() == [[5, 6, 8], [11, 5, 7]]
    assert batch.inputs["past_key_values.0.key"].shape == (2, 2, 0, 4)


@pytest.mark.parametrize("interface", [text_model(PREDICTOR), text_model(PREDICTOR, names=["input_ids"], length=6)])
def test_perplexity_ignores_padding(read, causal, interface):
    samples = read("a.txt", "a good film\na day\n", interface, tokenizer=causal, text_unit="line")
    chances = np.full(len(WORDS), 0.125 / (len(WORDS) - 3))
    chances[[6, 8, 10]] = 0.5, 0.25, 0.125  # good, film, day
    scorer = make_scorer(EvalSettings(), samples, interface)
    for batch in samples.batches():
        scorer.update({"logits": np.tile(np.log(chances) + 3, (*batch.inputs["input_ids"].shape, 1))}, batch)
    assert scorer.result() == {"score": pytest.approx((2 * 4 * 8) ** (1 / 3))}
    assert not scorer.higher_is_better and scorer.chance_warning() is None


def test_a_model_that_fills_masks_gets_lines_and_no_perplexity(read):
    samples = read("a.txt", "a film\nbad\n", text_model(PREDICTOR))
    assert len(samples) == 2
    assert make_scorer(EvalSettings(), samples, text_model(PREDICTOR)) is None


def test_an_encoders_windows_keep_their_special_tokens(read):
    samples = read("a.txt", "a good film bad day", text_model(EMBEDDER), text_unit="window", max_length=4)
    assert gathered(samples, "input_ids").tolist() == [[2, 5, 6, 3], [2, 8, 7, 3]]


def test_strings_in_memory(tmp_path):
    samples = in_order(text_model(CLASSIFIER), source=["good", "bad"], tokenizer=word_list(tmp_path))
    assert gathered(samples, "input_ids").tolist() == [[2, 6, 3], [2, 7, 3]]


def test_a_missing_or_broken_tokenizer(read, tmp_path):
    (tmp_path / "broken.json").write_text("{")
    cases = {None: "Name the model's tokenizer", "broken.json": "cannot be loaded", "absent": "has no tokenizer.json"}
    for name, message in cases.items():
        with pytest.raises(InputError, match=message):
            read("a.txt", "a film\n", text_model(CLASSIFIER), tokenizer=name and str(tmp_path / name))
    with pytest.raises(InputError, match=r"data\.tokenizer"):
        read("a.csv", "text,label\na film,1\n", text_model(CLASSIFIER), tokenizer=None)


@pytest.mark.parametrize("unit", ["line", "window"])
def test_the_share_of_unknown_tokens_leaves_out_special_ones_and_padding(tmp_path, unit):
    def shares(text):
        interface = text_model(length=10)
        split = opened(interface, source=[text] * 16, tokenizer=word_list(tmp_path), text_unit=unit)
        return {part.unknown_token_share for part in (split.fit, split.calibration, split.select, split.verify)}

    assert shares("a good zebra film") == {0.25}
    assert shares("zebra quagga") == {1}
    assert shares("good film") == {0}
    assert opened(model(spec("x", "n", 2)), source=np.eye(2)).fit.unknown_token_share is None
