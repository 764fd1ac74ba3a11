"""Checkpoints through transformers' exporter, against transformers itself."""

import numpy as np
import pytest
import torch

import quantmill
from quantmill.errors import InputError
from quantmill.graph.io.checkpoint import export_checkpoint
from quantmill.graph.io.model_folder import open_folder
from quantmill.usage.generation import Generator
from tests.seq2seq.models import WORDS, sentences, write_tokenizer


def saved(model, folder):
    model.eval().save_pretrained(folder)
    write_tokenizer(folder)
    return folder


@pytest.mark.slow
def test_generation_on_an_exported_t5_gives_the_tokens_of_transformers(tmp_path):
    from transformers import T5Config, T5ForConditionalGeneration

    torch.manual_seed(0)
    sizes = dict(d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=2, initializer_factor=3.0)
    model = T5ForConditionalGeneration(T5Config(vocab_size=len(WORDS), decoder_start_token_id=0, **sizes))
    model.generation_config.update(max_length=24, min_length=6, no_repeat_ngram_size=2, repetition_penalty=1.3)
    source = open_folder(str(saved(model, tmp_path / "model")))
    exported = export_checkpoint(source, "model", False, tmp_path / "export")
    assert exported.graphs == ("encoder_model.onnx", "decoder_model_merged.onnx")
    generator = Generator(exported)
    for ids in (torch.randint(3, len(WORDS), (1, length)) for length in (1, 5, 17)):
        tokens = generator.tokens(generator.encode({"input_ids": ids.numpy(), "attention_mask": np.ones_like(ids)}))
        assert tokens == model.generate(ids)[0].tolist() and len(set(tokens)) > 3


@pytest.mark.slow
def test_a_quantized_checkpoint_opens_in_transformers(tmp_path):
    from transformers import BertConfig, BertForSequenceClassification
    from transformers.exporters import ExportedModel

    torch.manual_seed(0)
    sizes = dict(
        hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2, initializer_range=0.2
    )
    model = BertForSequenceClassification(BertConfig(vocab_size=len(WORDS), num_labels=8, **sizes))
    result = quantmill.quantize(
        saved(model, tmp_path / "model"), sentences(48), output_dir=tmp_path / "out", refine="none"
    )
    assert "Taken from the model's folder: the tokenizer." in result.notes and result.metrics["size_ratio"] > 2
    ids = torch.randint(3, len(WORDS), (3, 9))
    feed = dict(input_ids=ids, attention_mask=torch.ones_like(ids), token_type_ids=torch.zeros_like(ids))
    expected, found = model(**feed).logits, ExportedModel.from_pretrained(tmp_path / "out")(**feed).logits
    assert 0 < (found - expected).norm() < 0.1 * expected.norm()


def test_pickled_weights_are_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": ["BertModel"]}')
    (tmp_path / "pytorch_model.bin").write_bytes(b"")
    with pytest.raises(InputError, match="Pickled weights can run code"):
        quantmill.quantize(tmp_path, ["text"], output_dir=tmp_path / "out")
