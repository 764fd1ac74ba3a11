"""Text as a model's token inputs: a sample is a line, a row, or a window of running text."""

import hashlib
import json
from collections.abc import Iterator

import numpy as np

from quantmill.data.readers.corpus import Corpus
from quantmill.data.readers.spill import Records
from quantmill.data.readers.tokenizer import Tokenizer
from quantmill.data.source import IGNORED_TOKEN, LABELS, Sample, Source, counted
from quantmill.data.token_roles import embedding, rank, token_logits, token_roles, width
from quantmill.errors import InputError
from quantmill.graph.interface import Interface
from quantmill.settings.data import DataSettings

_USUAL_LENGTH = 128


class TextSource(Source):
    def __init__(self, corpus: Corpus, interface: Interface, data: DataSettings, what: str) -> None:
        super().__init__()
        self._roles = token_roles(interface)
        if "ids" not in self._roles:
            raise InputError(
                f"{what} is read as text, but the model takes {', '.join(map(str, interface.inputs))} and no tokens. "
                "Give numbers as a table or an .npz, and leave data.tokenizer unset."
            )
        if data.tokenizer is None:
            raise InputError(f"{what} holds text. Name the model's tokenizer in data.tokenizer.")
        self._fixed_length = width(self._roles["ids"])
        length = min(data.max_length or self._fixed_length or _USUAL_LENGTH, self._fixed_length or 2**31)
        self._tokenizer = tokenizer = Tokenizer(data.tokenizer, length)
        self.next_token = token_logits(interface, tokenizer.vocabulary) is not None and not tokenizer.fills_masks
        self._windows = self.next_token if data.text_unit == "auto" else data.text_unit == "window"
        pairs = not self._windows and len(next(corpus.rows(), [])) == 2
        self.paired = pairs and not self.next_token and embedding(interface) is not None
        self._labels = None if self._windows or self.next_token else corpus.labels
        self.has_labels = self.next_token or self._labels is not None
        self.classes = self._labels.classes if self._labels else ()
        self._pads = {spec.name: tokenizer.pad_id if role == "ids" else 0 for role, spec in self._roles.items()}
        if "mask" in self._roles and rank(self._roles["ids"]) != 1:
            self.padding = self._pads | ({LABELS: IGNORED_TOKEN} if self.next_token else {})
        used = {
            "max_length": length == data.max_length,
            "columns": bool(corpus.origin),
            "label_column": bool(corpus.origin) and not (self._windows or self.next_token),
        }
        self.settings_used = frozenset(["tokenizer", "text_unit", *(name for name in used if used[name])])
        self.columns = corpus.columns

        self._records = Records(what)
        digest = hashlib.sha256(repr([tokenizer.digest, self._windows, self.next_token, self.paired]).encode())
        for item in self._cut_windows(corpus, length) if self._windows else self._split_pairs(corpus):
            record = json.dumps(item).encode()
            self._records.append(record)
            digest.update(record)
        digest.update(self._labels.values.tobytes() if self._labels else b"")
        self.digest = digest.hexdigest()
        unit = "window" if self._windows else "text pair" if pairs else "text"
        self.description = (
            f"{counted(len(self) // (2 if self.paired else 1), unit)}{corpus.origin}, "
            f"up to {length} tokens by {data.tokenizer}"
        )

    def __len__(self) -> int:
        return len(self._records)

    def read(self, index: int) -> Sample:
        ids, types = self._encoded(index)
        if not ids:  # Nothing but characters that the tokenizer drops.
            ids, types = [self._tokenizer.pad_id], [0]
        values = {"ids": ids, "types": types, "mask": [1] * len(ids), "positions": list(range(len(ids)))}
        inputs = {spec.name: self._padded(values[role], self._pads[spec.name]) for role, spec in self._roles.items()}
        return Sample(inputs, self._padded(ids, IGNORED_TOKEN) if self.next_token else self.label(index))

    def label(self, index: int) -> np.ndarray | None:
        if self._labels is None:
            return self.read(index).label if self.next_token else None
        if self.paired:
            return np.array([self._labels.values[index // 2], index // 2], dtype=np.float64)
        return self._labels.values[index, ...]

    def unknown_tokens(self, index: int) -> tuple[int, int]:
        return self._tokenizer.count_unknown(self._encoded(index)[0])

    def fingerprint(self, index: int) -> bytes:
        # One sentence recurs in many pairs, and only a whole pair is a duplicate.
        partner = self._records[index ^ 1] if self.paired else b""
        return hashlib.sha256(self._records[index] + partner).digest()

    def _encoded(self, index: int) -> tuple[list[int], list[int]]:
        item = json.loads(self._records[index])
        return (item, [0] * len(item)) if self._windows else self._tokenizer.encode(item)

    def _padded(self, values: list[int], pad: int) -> np.ndarray:
        return np.array(values + [pad] * ((self._fixed_length or 0) - len(values)), dtype=np.int64)

    def _split_pairs(self, corpus: Corpus) -> Iterator[list[str]]:
        for row in corpus.rows():
            yield from ([text] for text in row) if self.paired else [row]

    def _cut_windows(self, corpus: Corpus, length: int) -> Iterator[list[int]]:
        """Yield windows that do not overlap. A short one at the end counts only if it is all there is."""
        prefix, suffix = self._tokenizer.prefix, self._tokenizer.suffix
        room = length - len(prefix) - len(suffix)
        waiting: list[int] = []
        only_one = True
        for piece in corpus.stream():
            waiting += self._tokenizer.bare(piece)
            whole = len(waiting) - len(waiting) % room
            for start in range(0, whole, room):
                only_one = False
                yield prefix + waiting[start : start + room] + suffix
            del waiting[:whole]
        if only_one and len(waiting) > 1:
            yield prefix + waiting + suffix
