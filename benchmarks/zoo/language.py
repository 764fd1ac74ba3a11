"""Text models from Hugging Face, on SST-2, STS-B and WikiText-2."""

from functools import partial

import torch
from entry import Entry, Settings
from huggingface_hub import hf_hub_download

_AXES = ("batch", "sequence")
_WINDOW = 64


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
    paths = {"data.path": entry.first_lines("sst2/train.tsv", 161), "eval.path": entry.first_lines("sst2/dev.tsv", 161)}
    return paths | tokenizer(entry, repository)


def minilm(entry: Entry) -> Settings:
    repository = "Xenova/all-MiniLM-L6-v2"
    entry.copy_model(hf_hub_download(repository, "onnx/model.onnx"))
    fit = entry.folder / "sentences.txt"
    fit.write_text("\n".join(entry.sentences("train", 160, 40)) + "\n", encoding="utf-8")
    return {"data.path": fit, "eval.path": entry.first_lines("stsb/dev.csv", 160)} | tokenizer(entry, repository)


def distilgpt2(entry: Entry) -> Settings:
    from transformers import AutoModelForCausalLM

    repository = "distilbert/distilgpt2"
    entry.export(
        partial(AutoModelForCausalLM.from_pretrained, repository, use_cache=False), tokens(), ["logits"], _AXES
    )
    words = (entry.data / "wikitext2" / "valid.txt").read_text(encoding="utf-8").split(" ")
    paths = {"data.path": entry.folder / "fit.txt", "eval.path": entry.folder / "judge.txt"}
    paths["data.path"].write_text(" ".join(words[-3200:]), encoding="utf-8")
    paths["eval.path"].write_text(" ".join(words[:1600]), encoding="utf-8")
    return paths | tokenizer(entry, repository) | {"data.text_unit": "window", "data.max_length": _WINDOW}


MODELS = {"distilbert-sst2": distilbert, "minilm": minilm, "distilgpt2": distilgpt2}
