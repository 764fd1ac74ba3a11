"""A Hugging Face tokenizer from a hub name, a folder or a file, with our own length limit and no padding."""

import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

from quantmill.errors import InputError
from quantmill.storage import json_digest

_PAD_TOKENS = ("[PAD]", "<pad>", "<|endoftext|>", "</s>")
_MASK_TOKENS = ("[MASK]", "<mask>")


class Tokenizer:
    def __init__(self, name: str, max_length: int) -> None:
        try:
            definition = _definition(name)
            cut = {"direction": "Right", "max_length": max_length, "strategy": "LongestFirst", "stride": 0}
            self._whole = _built(definition | {"padding": None, "truncation": None})
            self._cut = _built(definition | {"padding": None, "truncation": cut})
            bare, wrapped = self.bare("a"), list(self._whole.encode("a").ids)
        except InputError:
            raise
        except Exception as error:  # The library raises plain Exception.
            raise InputError(
                f"data.tokenizer={name} cannot be loaded: {error}. Give a tokenizer.json, its folder or a hub name."
            ) from error
        start = next((at for at in range(len(wrapped)) if wrapped[at : at + len(bare)] == bare), 0)
        self.prefix, self.suffix = wrapped[:start], wrapped[start + len(bare) :]
        if max_length <= len(self.prefix) + len(self.suffix):
            raise InputError(f"A length of {max_length} holds only the special tokens. Raise data.max_length.")
        pads = [(definition.get("padding") or {}).get("pad_id"), *map(self._whole.token_to_id, _PAD_TOKENS), 0]
        self.pad_id: int = next(pad for pad in pads if pad is not None)
        self.vocabulary: int = self._whole.get_vocab_size(with_added_tokens=False)
        self.fills_masks = any(self._whole.token_to_id(token) is not None for token in _MASK_TOKENS)
        model = definition["model"]
        self._unknown = self._whole.token_to_id(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")
        added = [token["id"] for token in definition.get("added_tokens") or [] if token.get("special")]
        self._special = {*added, *self.prefix, *self.suffix} - {self._unknown}
        self.digest = json_digest([definition, max_length, version("tokenizers")])

    def bare(self, text: str) -> list[int]:
        """Return all the tokens of a text, and no special ones."""
        return list(self._whole.encode(text, add_special_tokens=False).ids)

    def decode(self, ids: list[int]) -> str:
        """Return the text, without special tokens."""
        return str(self._whole.decode(ids))

    def count_unknown(self, ids: list[int]) -> tuple[int, int]:
        """Return how many of an encoded sample's tokens are unknown, and how many are not special."""
        inner = ids[len(self.prefix) : len(ids) - len(self.suffix)]
        return inner.count(self._unknown), sum(token not in self._special for token in inner)

    def encode(self, texts: list[str]) -> tuple[list[int], list[int]]:
        """Return the tokens and segment numbers of one text, or of two that are read together."""
        takes_pair_as_one = len(texts) == 2 and type(self._cut).__name__ == "CompiledTokenizer"
        try:
            encoding = self._cut.encode(texts) if takes_pair_as_one else self._cut.encode(*texts)
        except Exception as error:
            raise InputError(f"The tokenizer fails on {texts[0][:60]!r}: {error}. Check data.tokenizer.") from error
        return list(encoding.ids), list(encoding.type_ids)


def _built(definition: dict[str, Any]) -> Any:
    import tokenizers

    loaded: Any = tokenizers.Tokenizer.from_str(json.dumps(definition))
    return loaded.compile() if hasattr(loaded, "compile") else loaded  # From version 1.0, this is a second step.


def _definition(name: str) -> dict[str, Any]:
    path = Path(name).expanduser()
    if path.is_file() and path.name != "vocab.txt":
        return dict(json.loads(path.read_text(encoding="utf-8-sig")))
    home = str(path.parent) if path.is_file() else name
    if not path.is_file() and (file := fetch_file(home, "tokenizer.json")):
        return dict(json.loads(file.read_text(encoding="utf-8-sig")))
    if file := fetch_file(home, "vocab.txt"):
        config = fetch_file(home, "tokenizer_config.json")
        return _word_pieces(file, json.loads(config.read_text(encoding="utf-8")) if config else {})
    raise InputError(
        f"data.tokenizer={name} has no tokenizer.json or vocab.txt, on this machine or on huggingface.co. "
        "Check the name and the connection, or give the path of a tokenizer.json."
    )


def fetch_file(home: str, file: str) -> Path | None:
    folder = Path(home).expanduser()
    if folder.is_dir() or folder.is_absolute() or folder.suffix == ".json" or home.startswith("."):
        return folder / file if (folder / file).is_file() else None
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(home.removeprefix("hf://"), file))
    except (OSError, errors.EntryNotFoundError, errors.HfHubHTTPError, errors.HFValidationError):
        return None


def _word_pieces(file: Path, config: dict[str, Any]) -> dict[str, Any]:
    """Return the definition of BERT's tokenizer, for the many models that ship only its word list.

    As JSON, because tokenizers 1.0 has neither `BertWordPieceTokenizer` nor `BertProcessing`.
    """
    words = file.read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")
    vocabulary = {word: number for number, word in enumerate(words)}
    if not {"[CLS]", "[SEP]", "[UNK]"} <= vocabulary.keys():
        raise InputError(f"{file} is not a BERT word list. Give data.tokenizer a tokenizer.json.")
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    special = [word for word in ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]") if word in vocabulary]
    return {
        "version": "1.0",
        "added_tokens": [{"id": vocabulary[word], "content": word, **flags} for word in special],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": config.get("tokenize_chinese_chars", True),
            "strip_accents": config.get("strip_accents"),
            "lowercase": config.get("do_lower_case", True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {
            "type": "BertProcessing",
            "sep": ["[SEP]", vocabulary["[SEP]"]],
            "cls": ["[CLS]", vocabulary["[CLS]"]],
        },
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": vocabulary,
        },
    }
