"""Text as a model's token inputs: a sample is a line, a row, or a window of running text."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from quantmill.data.io.chat_template import ChatTemplate, is_conversation
from quantmill.data.io.columns import columns_of, named_label
from quantmill.data.io.labels import Labels, column_labels
from quantmill.data.io.numerals import is_number
from quantmill.data.io.spill import Spill
from quantmill.data.io.table import LABEL_NAMES, Table
from quantmill.data.io.text_file import TextFile
from quantmill.data.io.tokenizer import Tokenizer
from quantmill.data.readers import READERS, Request
from quantmill.data.source import (
    IGNORED_TOKEN,
    LABELS,
    Annotations,
    Columns,
    Sample,
    Source,
    counted,
    listed,
    no_samples,
)
from quantmill.data.token_roles import embedding, rank, token_logits, token_roles, width
from quantmill.errors import InputError
from quantmill.graph.interface import Interface
from quantmill.settings.data import DataSettings
from quantmill.storage import json_digest

_DEFAULT_LENGTH = 128
_USUAL_COLUMNS = (("sentence1", "sentence2"), ("text1", "text2"), ("premise", "hypothesis"), ("text",), ("sentence",))
_CANDIDATES = ("passage", "document", "doc", "candidate", "answer", "text")
_RANKING_COLUMNS = tuple((query, candidate) for query in ("query", "question") for candidate in _CANDIDATES)
_REFERENCE_COLUMNS: tuple[tuple[str, ...], ...] = (
    ("source", "target"),
    ("src", "tgt"),
    ("input", "output"),
    ("source", "reference"),
)
_REFERENCE_COLUMNS += (("text", "summary"), ("document", "summary"), ("article", "highlights"), ("text", "translation"))
_MIN_CANDIDATES = 3  # For a query, on average. Pairs of other tasks repeat their first text less often.


@dataclass(frozen=True)
class Corpus:
    rows: Callable[[], Iterator[list[str]]]  # One text each, or a pair.
    stream: Callable[[], Iterator[str]]  # The same as running text.
    labels: Labels | None = None
    origin: str = ""  # Which columns were read.
    columns: Columns | None = None  # Their names, for a pair.


@READERS.register("text", suffixes=(".txt",), sidecar=True)
def read_text(path: str, *, request: Request) -> Source:
    if not request.settings.tokenizer and "ids" not in token_roles(request.interface):
        return READERS["table"](path, request=request)
    files = [TextFile(file, request.warnings) for file in request.files]
    corpus = Corpus(
        lambda: ([line.strip()] for file in files for line in file.lines() if line.strip()),
        lambda: (piece for file in files for piece in file.lines(in_pieces=True)),
    )
    return TextSource(corpus, request, path)


class TextSource(Source):
    def __init__(self, corpus: Corpus, request: Request, what: str) -> None:
        super().__init__()
        interface, data, generates = request.interface, request.settings, "generates" in request.config
        self._roles = token_roles(interface)
        if "ids" not in self._roles:
            raise InputError(
                f"{what} is read as text, but the model takes {', '.join(map(str, interface.inputs))} and no tokens. "
                "Give numbers as a table or an .npz, and leave data.tokenizer unset."
            )
        if data.tokenizer is None:
            raise InputError(f"{what} holds text. Name the model's tokenizer in data.tokenizer.")
        self._fixed_length = width(self._roles["ids"])
        length = min(data.max_length or self._fixed_length or _DEFAULT_LENGTH, self._fixed_length or 2**31)
        self._tokenizer = tokenizer = Tokenizer(data.tokenizer, length)
        self.next_token = token_logits(interface, tokenizer.vocabulary) is not None and not tokenizer.fills_masks
        self._windows = self.next_token if data.text_unit == "auto" else data.text_unit == "window"
        if generates and not self._windows:
            corpus, self.annotations = _with_references_apart(corpus, request, what)
        self._prefix = "" if self._windows else data.prefix or ""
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
            "labels": generates,
            "prefix": not self._windows,
            "label_column": bool(corpus.origin) and not (self._windows or self.next_token),
        }
        self.settings_used = frozenset(["tokenizer", "text_unit", *(name for name in used if used[name])])
        self.columns = corpus.columns

        self._records = Spill(what)
        digest = hashlib.sha256(repr([tokenizer.digest, self._windows, self.next_token, self.paired]).encode())
        for item in self._cut_windows(corpus, length) if self._windows else self._split_pairs(corpus):
            record = json.dumps(item).encode()
            self._records.append(record)
            digest.update(record)
        digest.update(self._labels.values.tobytes() if self._labels else b"")
        digest.update(self.annotations.digest.encode() if self.annotations else b"")
        if pairs and data.discover and (self.paired or _gives_one_score(interface)):
            self.queries = _queries(corpus, 2 if self.paired else 1)
        self.digest = digest.hexdigest()
        self.warnings += _prefix_warnings(request.config.get("prefixes", ()), self, what) if not self._windows else []
        unit = "window" if self._windows else "text pair" if pairs else "text"
        self.description = (
            f"{counted(len(self) // (2 if self.paired else 1), unit)}{corpus.origin}, "
            f"up to {length} tokens by {data.tokenizer}"
        )

    def __len__(self) -> int:
        return len(self._records)

    def stored(self, index: int) -> Sample:
        ids, types = self._encoded(index)
        if not ids:  # Nothing but characters that the tokenizer drops.
            ids, types = [self._tokenizer.pad_id], [0]
        values = {"ids": ids, "types": types, "mask": [1] * len(ids), "positions": list(range(len(ids)))}
        inputs = {spec.name: self._padded(values[role], self._pads[spec.name]) for role, spec in self._roles.items()}
        return Sample(inputs, self._padded(ids, IGNORED_TOKEN) if self.next_token else self.label(index))

    def label(self, index: int) -> np.ndarray | None:
        if self._labels is None:
            return self.stored(index).label if self.next_token else None
        if self.paired:
            return np.array([self._labels.values[index // 2], index // 2], dtype=np.float64)
        return self._labels.values[index, ...]

    def texts(self, index: int) -> list[str]:
        return [] if self._windows else list(json.loads(self._records[index]))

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
        for first, *others in corpus.rows():
            row = [self._prefix + first, *others]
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


def _with_references_apart(corpus: Corpus, request: Request, what: str) -> tuple[Corpus, Annotations | None]:
    """For a model that generates, a second column or the lines of `labels` hold what it should write."""
    origin, files = Path(what), []
    references = [row[1] for row in corpus.rows() if row[1:]]
    if request.settings.labels is not None:
        files = [origin := request.given_labels()]
        references = [line.strip() for line in TextFile(origin, request.warnings).lines() if line.strip()]
        if len(references) != (count := sum(1 for _ in corpus.rows())):
            raise InputError(
                f"{origin} has {counted(len(references), 'line')} of text, and {what} has {count:,}. "
                "Give one reference for each text, in the same order."
            )
    inputs = replace(corpus, rows=lambda: (row[:1] for row in corpus.rows()), labels=None)
    by_index = dict(enumerate(references))
    return inputs, Annotations("text", origin, by_index, json_digest(references), files) if references else None


def _prefix_warnings(prefixes: Sequence[str], source: TextSource, what: str) -> list[str]:
    if (
        not prefixes
        or not len(source)
        or ":" in source.texts(0)[0][:80]
        or any(source.texts(index)[0].startswith(tuple(prefixes)) for index in range(len(source)))
    ):
        return []
    known = ", ".join(f"'{prefix}'" for prefix in prefixes)
    return [f"The model is told its task by a prefix, and the texts of {what} have none. Set data.prefix: {known}."]


def _gives_one_score(interface: Interface) -> bool:
    return any(rank(spec) == 1 or (rank(spec) == 2 and width(spec) in (1, 2, None)) for spec in interface.outputs)


def _queries(corpus: Corpus, samples_a_row: int) -> np.ndarray | None:
    numbers: dict[str, int] = {}
    queries = np.array([numbers.setdefault(row[0], len(numbers)) for row in corpus.rows()])
    return queries.repeat(samples_a_row) if len(queries) >= _MIN_CANDIDATES * len(numbers) else None


def from_strings(texts: list[str]) -> Corpus:
    return Corpus(lambda: ([text.strip()] for text in texts if text.strip()), lambda: (text + "\n" for text in texts))


def from_table(table: Table, data: DataSettings, warnings: list[str], generates: bool = False) -> Corpus:
    has_lists = any(isinstance(cell, list) for cells in table.head() for cell in cells)
    template = ChatTemplate.find(Path(str(data.tokenizer))) if has_lists else None
    columns, label = _columns(table, data, warnings, template is not None, generates)

    def text_of(cell: Any) -> str:
        return template.render(cell).strip() if template and cell and is_conversation(cell) else _text(cell)

    def filled() -> Iterator[tuple[int, list[Any]]]:
        return ((number, cells) for number, cells in table.rows() if all(_text(cells[at]) for at in columns))

    def rows() -> Iterator[list[str]]:
        return ([text_of(cells[at]) for at in columns] for _, cells in filled())

    empty = []
    for number, cells in table.rows():
        for at in columns:
            if isinstance(cells[at], list | dict | bytes) and not (template and is_conversation(cells[at])):
                raise InputError(
                    f"The value of {table.where(number, at)} is not text. Check data.columns. A conversation needs "
                    "'role' and 'content' in each message, and a tokenizer folder with a chat template."
                )
        if not all(_text(cells[at]) for at in columns):
            empty.append(f"{table.unit} {number}")
    if empty:
        warnings.append(f"Left out {counted(len(empty), 'row')} of {table.path} with no text: {listed(empty)}.")
    labels = None if label is None else column_labels(table, label, filled(), warnings)
    origin = " from " + " and ".join(f"column '{table.names[at]}'" for at in columns)
    if labels is not None and label is not None:
        origin += f" with labels from '{table.names[label]}'"
    return Corpus(
        rows, lambda: (text + "\n" for row in rows() for text in row), labels, origin, columns_of(table, columns, label)
    )


def _text(cell: Any) -> str:
    return "" if cell is None or cell == [] else str(cell).strip()


def _columns(
    table: Table, data: DataSettings, warnings: list[str], has_template: bool, generates: bool
) -> tuple[list[int], int | None]:
    """Return the indices of the text, or of a pair of texts, and of the label."""
    head = table.head()
    if not head:
        raise no_samples(table.path)

    def most(place: int, test: Callable[[Any], bool]) -> bool:
        return 2 * sum(test(cells[place]) for cells in head) > len(head)

    label = None if data.label_column is None else table.column("data.label_column", data.label_column)
    if data.columns is not None:
        columns = [table.column("data.columns", column) for column in data.columns]
    else:
        known = (*_REFERENCE_COLUMNS * generates, *_RANKING_COLUMNS * data.discover, *_USUAL_COLUMNS)
        usual = ([at for key in keys if (at := table.find([key])) is not None] for keys in known)
        named = next((found for found, keys in zip(usual, known, strict=True) if len(found) == len(keys)), [])
        free = table.others(label, table.find(LABEL_NAMES))
        words = [at for at in free if most(at, lambda cell: isinstance(cell, str) and not is_number(cell))]
        conversations = [at for at in free if has_template and most(at, is_conversation)]
        columns = named or conversations or [at for at in words if most(at, lambda cell: " " in _text(cell))] or words
    if len(columns) not in (1, 2):
        raise InputError(
            f"Which columns of {table.path} hold the text? Name one, or a pair, in data.columns: "
            f"it has {', '.join(table.names[:20])}."
        )
    if generates:
        return columns + ([label] if label is not None and len(columns) == 1 else []), None
    if label is None and data.discover:
        label = table.find(["relevance", "relevant", "grade"])
    if label is None and (label := named_label(table, warnings)) is None:
        left = table.others(*columns)
        left = [at for at in left if most(at, is_number)] or left
        label = left[0] if len(left) == 1 else None
    return columns, None if label in columns else label
