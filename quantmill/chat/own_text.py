"""Calibration text that the model writes itself (Liu et al. 2023): prose, code and conversations."""

import tempfile
from collections import deque
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path

import numpy as np
import torch

from quantmill.chat.float_model import FloatModel
from quantmill.chat.packed import BlockFormat
from quantmill.chat.runtime import Decoder
from quantmill.chat.template import ChatTokenizer
from quantmill.memory import release_memory
from quantmill.progress import track

_CACHE_BYTES, _MAX_ROWS = 1 << 29, 48
_BLOCK_SIZE = 64
_PROSE = ("The", "In", "A", "When", "It was", "This", "Abstract\n\n", "Chapter", "# ", "According to", "How to", "1.")
_CODE = (
    *("import ", "from ", "def ", "class ", '"""', "#!/bin/bash\n", "#include <", "package ", "const ", "/**\n * "),
    *("use ", "SELECT ", "<!DOCTYPE html>\n", '{\n  "', "## Usage\n\n", "# Installation\n\n", "diff --git ", "name: "),
)
_REQUESTS = ("", "", "What", "How", "Why", "Write a", "Explain", "Can you", "I need", "Write a function", "Solve")


def write_own_text(model: FloatModel, count: int, length: int, seed: int) -> np.ndarray:
    """Return `count` x `length` tokens, sampled at a temperature of 1. The kinds of text take turns.

    An 8-bit copy writes them, which takes a quarter of the float model's memory.
    """
    if not count:
        return np.zeros((0, length), np.int64)
    tokenizer = ChatTokenizer(model.folder)
    kinds = cycle([_prose, _code, _conversation if tokenizer.has_template else _prose])
    scripts = [next(kinds)(tokenizer, np.random.RandomState([seed, row])) for row in range(count)]
    draws = np.random.RandomState(seed).random_sample((count, length))
    cache_bytes = sum(array.nbytes for array in model.cache_of(length).values())
    rows = min(max(_CACHE_BYTES // max(cache_bytes, 1), 1), _MAX_ROWS)
    parts = [slice(start, start + rows) for start in range(0, count, rows)]
    found = {layer.matrix.key: BlockFormat.fitting(layer.matrix.shape[0], 8, _BLOCK_SIZE) for layer in model.layers}
    with tempfile.TemporaryDirectory(prefix="quantmill-", ignore_cleanup_errors=True) as folder:
        copy = model.rounded_to_nearest({key: form for key, form in found.items() if form}, Path(folder))
        release_memory()
        decoder = Decoder(copy)
        written = (_sampled(decoder, tokenizer, scripts[part], draws[part]) for part in parts)
        return np.concatenate(list(track(written, "Writing calibration text", len(parts))))


def _sampled(
    decoder: Decoder, tokenizer: ChatTokenizer, scripts: list[Iterator[list[int]]], draws: np.ndarray
) -> np.ndarray:
    """A script gives the opening, and what replaces each end token. Rows go in step, so none needs padding."""
    tokens, step = np.zeros(draws.shape, np.int64), decoder.start(*draws.shape)
    queues = [deque(next(script)) for script in scripts]
    for place in range(draws.shape[1]):
        if place:
            totals = torch.from_numpy(step(tokens[:, place - 1 : place])[:, 0]).softmax(-1).cumsum(-1)
            bounds = torch.from_numpy(draws[:, place, None]).float() * totals[:, -1:]
            tokens[:, place] = torch.searchsorted(totals, bounds)[:, 0].clamp_max(totals.shape[1] - 1).numpy()
        for row, queue in enumerate(queues):
            if not queue and tokens[row, place] in tokenizer.end_tokens:
                queue += next(scripts[row])
            if queue:
                tokens[row, place] = queue.popleft()
    return tokens


def _prose(tokenizer: ChatTokenizer, random: np.random.RandomState) -> Iterator[list[int]]:
    """A random word sets the topic."""
    start = tokenizer.document("")
    while True:
        opening = tokenizer.tokenizer.bare(_PROSE[random.randint(len(_PROSE))]) * random.randint(2)
        yield [*start, *opening, int(random.randint(tokenizer.tokenizer.vocabulary))]
        start = tokenizer.tokenizer.bare("\n\n")


def _code(tokenizer: ChatTokenizer, random: np.random.RandomState) -> Iterator[list[int]]:
    start = tokenizer.document("")
    while True:
        yield start + tokenizer.tokenizer.bare(_CODE[random.randint(len(_CODE))].rstrip(" "))
        start = tokenizer.tokenizer.bare("\n\n")


def _conversation(tokenizer: ChatTokenizer, random: np.random.RandomState) -> Iterator[list[int]]:
    """The model writes the user's messages too (Xu et al. 2024)."""
    before_request, before_answer, later = tokenizer.separators
    while True:
        yield tokenizer.tokenizer.bare(before_request + _REQUESTS[random.randint(len(_REQUESTS))]) or [0]
        yield tokenizer.tokenizer.bare(before_answer)
        before_request = later
