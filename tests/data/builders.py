"""Small interfaces, files and tokenizers for the data tests."""

from dataclasses import replace

import numpy as np

from quantmill.data import open_data
from quantmill.graph.interface import Interface, TensorSpec
from quantmill.metrics.selection import scoring_warnings
from quantmill.settings import DataSettings, EvalSettings

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "good", "bad", "film", "cafe", "day", ",", ";", '"', "very"]


def spec(name, *shape, dtype="float32"):
    return TensorSpec(name, dtype, shape)


def model(*inputs, outputs=None):
    return Interface(inputs, tuple(outputs or [spec("y", "n", 10)]))


def text_model(*outputs, names=("input_ids", "attention_mask"), batch="n", length="t"):
    return model(*(spec(name, batch, length, dtype="int64") for name in names), outputs=outputs)


def opened(interface, path=None, *, source=None, eval_source=None, evaluation=None, seed=0, **settings):
    data = DataSettings(path=path and str(path), **settings)
    evaluation = evaluation or EvalSettings()
    split = open_data(data, evaluation, interface, seed, source=source, eval_source=eval_source)
    return replace(split, warnings=(*split.warnings, *scoring_warnings(evaluation, split.verify, interface)))


def in_order(interface, path=None, *, source=None, **settings):
    """Return all the samples as they are stored."""
    evaluation = EvalSettings(path=path and str(path))
    return opened(interface, path, source=source, eval_source=source, evaluation=evaluation, **settings).verify


def gathered(samples, name="x"):
    return np.concatenate([batch.trim(batch.inputs[name]) for batch in samples.batches()])


def labels_of(samples):
    return np.concatenate([batch.labels for batch in samples.batches()]).tolist()


def word_list(folder):
    """Write a BERT tokenizer whose token numbers are the places in WORDS."""
    (folder / "tokenizer").mkdir(exist_ok=True)
    (folder / "tokenizer" / "vocab.txt").write_text("\n".join(WORDS) + "\n")
    return str(folder / "tokenizer")
