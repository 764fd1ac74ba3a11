"""Text models from Hugging Face, on SST-2, STS-B and WikiText-2."""

from functools import partial

import torch
from entry import Entry, Settings
from huggingface_hub import hf_hub_download

_AXES = ("batch", "sequence")
_WINDOW, _SENTENCE = 128, 56
_WINDOWS_TO_FIT, _WINDOWS_TO_JUDGE = 176, 32


def tokens() -> dict[str, torch.Tensor]:
    return {name: torch.ones(2, 16, dtype=torch.int64) for name in ("input_ids", "attention_mask")}


def tokenizer(entry: Entry, repository: str) -> Settings:
    from transformers import AutoTokenizer

    AutoTokenizer.from_pretrained(repository).save_pretrained(entry.folder)
    return {"data.tokenizer": entry.folder / "tokenizer.json"}


def distilbert(entry: Entry) -> Settings:
    from transformers import AutoModelForSequenceClassification

    repository = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    entry.export(partial(AutoModelForSequenceClassification.from_pretrained, repository), tokens(), ["logits"], _AXES)
    paths = {"data.path": entry.first_lines("sst2/train.tsv", 177), "eval.path": entry.data / "sst2" / "dev.tsv"}
    return paths | tokenizer(entry, repository) | {"data.max_length": _SENTENCE}


def minilm(entry: Entry) -> Settings:
    repository = "Xenova/all-MiniLM-L6-v2"
    entry.copy_model(hf_hub_download(repository, "onnx/model.onnx"))
    fit = entry.folder / "sentences.txt"
    fit.write_text("\n".join(entry.sentences("train", 176, 40)) + "\n", encoding="utf-8")
    paths = {"data.path": fit, "eval.path": entry.data / "stsb" / "dev.csv"}
    return paths | tokenizer(entry, repository) | {"data.max_length": _SENTENCE}


def distilgpt2(entry: Entry) -> Settings:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    repository = "distilbert/distilgpt2"
    entry.export(
        partial(AutoModelForCausalLM.from_pretrained, repository, use_cache=False), tokens(), ["logits"], _AXES
    )
    text = (entry.data / "wikitext2" / "valid.txt").read_text(encoding="utf-8")
    spans = AutoTokenizer.from_pretrained(repository)(text, return_offsets_mapping=True, verbose=False).offset_mapping
    spare = _WINDOW // 2  # A cut may change the tokens beside it, and a part of a window is dropped.
    paths = {"data.path": entry.folder / "fit.txt", "eval.path": entry.folder / "judge.txt"}
    paths["data.path"].write_text(text[spans[-_WINDOWS_TO_FIT * _WINDOW - spare][0] :], encoding="utf-8")
    paths["eval.path"].write_text(text[: spans[_WINDOWS_TO_JUDGE * _WINDOW + spare][0]], encoding="utf-8")
    return paths | tokenizer(entry, repository) | {"data.text_unit": "window", "data.max_length": _WINDOW}


MODELS = {"distilbert-sst2": distilbert, "minilm": minilm, "distilgpt2": distilgpt2}
