"""The float32 folder of a decoder, opened for quantizing."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

from quantmill.chat import solver
from quantmill.chat.feeds import Feeds
from quantmill.chat.float_graph import read_prompt_graph
from quantmill.chat.folder import ExportFolder
from quantmill.chat.layers import layers_of
from quantmill.chat.packed import BlockFormat, PackedWeights
from quantmill.chat.segments import Segments
from quantmill.chat.writer import write_folder
from quantmill.errors import InputError


class FloatModel:
    def __init__(self, path: Path) -> None:
        self.folder = ExportFolder.at(path)
        self._graph = read_prompt_graph(self.folder.prompt_graph)
        self.layers = layers_of(self._graph)
        if all(layer.is_embedding for layer in self.layers):
            raise InputError("The model has no MatMul or Gemm with a float weight. Give the float model's export.")

    def segments(self, device: torch.device) -> Segments:
        return Segments(self._graph, self.layers, Feeds.of(self.folder, self.folder.prompt_graph), device)

    def cache_of(self, length: int) -> dict[str, np.ndarray]:
        """Return the KV cache of one sequence."""
        return Feeds.of(self.folder, self.folder.step_graph).empty_cache(1, length)

    @property
    def scaling_bytes(self) -> int:
        """The most that the layers' input scales add to the files."""
        inputs = {layer.input: layer.matrix.shape[0] for layer in self.layers if not layer.is_embedding}
        return 4 * sum(inputs.values()) * 2 * len(self.folder.graphs)

    def rounded_to_nearest(self, formats: Mapping[str, BlockFormat], path: Path) -> ExportFolder:
        """Write a folder under `path` that needs no calibration."""
        weights = PackedWeights(path)
        for matrix in dict.fromkeys(layer.matrix for layer in self.layers if layer.matrix.key in formats):
            weights[matrix.key] = solver.nearest(matrix.read(), formats[matrix.key])
        return write_folder(self.folder, weights, path / "folder")
