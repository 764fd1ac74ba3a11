"""The cleaned float model that every stage reads, and its stored form."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from onnx_ir import Model

from quantmill.graph.io.reader import MappedTensor, read_model
from quantmill.graph.io.writer import save_onnx
from quantmill.graph.passes.qdq_removal import SourceEncoding
from quantmill.memory import release_memory
from quantmill.storage import read_versioned_json, write_versioned_json

_FORMAT_VERSION = 1
_SMALL_BYTES, _LARGE_BYTES = 2**27, 2**30
_MANIFEST, _GRAPH = "prepared.json", "prepared.onnx"


@dataclass(frozen=True)
class PreparedModel:
    """A sorted graph without functions, whose names are unique and whose constants are main-graph initializers.

    Nothing may change `ir`: edit a `clone_model` of it.
    """

    ir: Model
    notes: tuple[str, ...] = ()  # What the user should be told about loading.
    encodings: tuple[SourceEncoding, ...] = ()  # Of the source's own QDQ nodes.
    spares_memory: bool = False  # Whether it is treated as large, whatever its size.

    @cached_property
    def _bytes(self) -> int:
        tensors = (value.const_value for value in self.ir.graph.initializers.values())
        return sum(tensor.nbytes for tensor in tensors if tensor is not None)

    @property
    def is_small(self) -> bool:
        """Whether a copy of the weights takes too little memory to avoid, even where that would cost little."""
        return self._bytes <= _SMALL_BYTES

    @property
    def is_large(self) -> bool:
        """Whether stages should spend time to avoid holding copies of the weights."""
        return self.spares_memory or self._bytes > _LARGE_BYTES

    @property
    def is_mapped(self) -> bool:
        """Whether the weights are memory-mapped, but for so few that they count as small."""
        tensors = (value.const_value for value in self.ir.graph.initializers.values())
        return self._bytes - sum(item.nbytes for item in tensors if isinstance(item, MappedTensor)) <= _SMALL_BYTES

    def for_few_passes(self) -> Self:
        """Return the same graph for executors that run too few batches to gain from keeping the weights at hand."""
        return self if self.is_small else replace(self, spares_memory=True)

    def save(self, folder: Path) -> None:
        """Write the same bytes for the same model. ONNX Runtime can run the folder's prepared.onnx as it is."""
        folder.mkdir(parents=True, exist_ok=True)
        # Not ir.save_safetensors: it leaves a weight unaligned after one of odd size.
        save_onnx(self.ir, folder / _GRAPH, single_file_limit=0)
        write_versioned_json(
            folder / _MANIFEST, _FORMAT_VERSION, {"notes": self.notes, "encodings": list(map(vars, self.encodings))}
        )

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Read a saved model. Its weights are mapped into memory when they are used."""
        manifest = read_versioned_json(folder / _MANIFEST, _FORMAT_VERSION)
        encodings = tuple(SourceEncoding(**fields) for fields in manifest.get("encodings", ()))
        return cls(read_model(folder / _GRAPH), tuple(manifest["notes"]), encodings)


def release_weights(model: PreparedModel) -> None:
    """Free what dropped graphs and executors hold. It would otherwise stay through the next step."""
    if not model.is_small:
        release_memory()
