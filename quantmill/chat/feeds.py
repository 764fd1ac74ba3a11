"""A decoder's inputs for a run of tokens: the mask, the positions and the KV cache."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from quantmill.chat.folder import GENAI_CONFIG, ExportFolder
from quantmill.errors import InputError
from quantmill.graph.interface import Interface, TensorSpec
from quantmill.graph.io import protos, validation

IDS, MASK, POSITIONS, BRANCH, LOGITS = "input_ids", "attention_mask", "position_ids", "use_cache_branch", "logits"
_PAST, _PRESENT = "past_key_values.", "present."


@dataclass(frozen=True)
class Feeds:
    interface: Interface
    head_size: int | None  # GenAI's graphs leave it out of the cache's shape.

    @classmethod
    def of(cls, folder: ExportFolder, graph: Path) -> "Feeds":
        head_size = folder.config(GENAI_CONFIG).get("model", {}).get("decoder", {}).get("head_size")
        feeds = cls(protos.interface_of(validation.read_proto(graph)), head_size)
        inputs, outputs = ({spec.name for spec in side} for side in (feeds.interface.inputs, feeds.interface.outputs))
        cache = {spec.name for spec in feeds._cache() if None not in feeds._sizes(spec)}
        if other := sorted(inputs - {IDS, MASK, POSITIONS, BRANCH, *cache}):
            raise InputError(
                f"{graph.name} takes {other[0]}, so it is not a decoder of text with a plain KV cache. To quantize it "
                "as any other model, give the .onnx file as model.path, and its inputs as data.path."
            )
        if IDS not in inputs or LOGITS not in outputs or not any(name.startswith(_PRESENT) for name in outputs):
            raise InputError(
                f"{graph.name} does not turn {IDS} into {LOGITS} and a KV cache. Export it for text generation with "
                "a cache or, if it is no chat model, give the .onnx file as model.path."
            )
        return feeds

    @property
    def cache_names(self) -> dict[str, str]:
        """The input that takes each output of the cache in the next step."""
        names = (spec.name for spec in self.interface.outputs if spec.name.startswith(_PRESENT))
        return {name: _PAST + name.removeprefix(_PRESENT) for name in names}

    def empty_cache(self, rows: int, room: int = 0) -> dict[str, np.ndarray]:
        sizes = {spec.name: self._sizes(spec) for spec in self._cache()}
        return {
            name: np.zeros((rows, heads or 0, room, size or 0), np.float32) for name, (heads, size) in sizes.items()
        }

    def tokens(self, ids: np.ndarray, past: int = 0) -> dict[str, np.ndarray]:
        """Return all inputs but the cache, for `ids` after `past` tokens."""
        rows, length = ids.shape
        known: Mapping[str, np.ndarray] = {
            IDS: ids,
            MASK: np.ones((rows, past + length)),
            POSITIONS: np.tile(np.arange(past, past + length), (rows, 1)),
            BRANCH: np.array([past > 0]),
        }
        return {spec.name: known[spec.name].astype(spec.dtype) for spec in self.interface.inputs if spec.name in known}

    def prompt(self, ids: np.ndarray) -> dict[str, np.ndarray]:
        return self.tokens(ids) | self.empty_cache(len(ids))

    def _cache(self) -> list[TensorSpec]:
        return [spec for spec in self.interface.inputs if spec.name.startswith(_PAST) and len(spec.shape or ()) == 4]

    def _sizes(self, spec: TensorSpec) -> tuple[int | None, int | None]:
        _, heads, _, size = spec.shape or ()
        return heads if isinstance(heads, int) else None, size if isinstance(size, int) else self.head_size
