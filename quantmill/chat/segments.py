"""Cuts a decoder's graph before each layer, and runs it one segment at a time with only that segment's weights."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from quantmill import ops
from quantmill.chat.feeds import LOGITS, Feeds
from quantmill.chat.layers import Layer
from quantmill.executor.runner import GraphRunner, Interceptor, compute_plainly
from quantmill.graph.nodes import name_of
from quantmill.stages.blocks.partition import needed_nodes

Tensors = dict[str, Any]


@dataclass(frozen=True)
class Segment:
    """The nodes since the last cut. It ends before the next layers, which all read the same tensor."""

    carried: tuple[str, ...]  # What later segments read.
    next_layers: tuple[Layer, ...]  # None after the last segment, which gives the logits.


class Segments:
    def __init__(self, model: ir.Model, layers: Iterable[Layer], feeds: Feeds, device: torch.device) -> None:
        self.device, self._feeds = device, feeds
        self._segments = _cut(model.graph, {layer.node: layer for layer in layers if not layer.is_embedding})
        self._runner = GraphRunner(model, device, self._parameter)
        self._held: dict[ir.Value, Any] = {}
        self._replacement: Callable[[ir.Value], torch.Tensor | None] = lambda value: None

    def __iter__(self) -> Iterator[Segment]:
        return iter(self._segments)

    @contextmanager
    def holding_weights(self, replacement: Callable[[ir.Value], torch.Tensor | None] | None = None) -> Iterator[None]:
        """Keep each weight that is read within the block. `replacement` may give another in place of the stored one."""
        self._replacement = replacement or (lambda value: None)
        try:
            yield
        finally:
            self._held = {}

    def run(
        self, segment: Segment, ids: np.ndarray, carried: Mapping[str, Any], around: Interceptor = compute_plainly
    ) -> Tensors:
        """`carried` is the result of the segment before, for the same tokens."""
        feed = {name: ops.to_torch(array) for name, array in self._feeds.prompt(ids).items()} | dict(carried)
        return dict(zip(segment.carried, self._runner.run(self.placed(feed), segment.carried, around), strict=True))

    def placed(self, tensors: Tensors) -> Tensors:
        return {name: self._placed(tensor) for name, tensor in tensors.items()}

    def _parameter(self, value: ir.Value) -> Any:
        if value not in self._held:
            other = self._replacement(value)
            self._held[value] = self._placed(ops.to_torch(value.const_value)) if other is None else other
        return self._held[value]

    def _placed(self, tensor: Any) -> Any:
        """Integers are sizes and indices, which the interpreter moves when an op needs them there."""
        return tensor.to(self.device) if isinstance(tensor, torch.Tensor) and tensor.is_floating_point() else tensor


def _cut(graph: ir.Graph, layers: Mapping[ir.Node, Layer]) -> list[Segment]:
    """What follows from constants alone is computed again, and the graph's inputs are fed again."""
    nodes, last_read = needed_nodes(graph, [LOGITS])
    groups = defaultdict(list)
    for layer in (layers[node] for node in nodes if node in layers):
        groups[layer.input].append(layer)
    inputs, live, segments = set(map(name_of, graph.inputs)), set[str](), []
    for index, node in enumerate(nodes):
        if node in layers and layers[node].input.name in live and (group := groups.pop(layers[node].input, None)):
            segments.append(Segment(tuple(sorted(live)), tuple(group)))
        read = {name_of(value) for value in (*node.inputs, *ops.outer_values(node)) if value is not None}
        if read & live or read & inputs:
            live.update(map(name_of, node.outputs))
        live = {name for name in live if last_read.get(name, 0) > index}
    return [*segments, Segment((LOGITS,), ())]
