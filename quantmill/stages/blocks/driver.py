"""One pass over the samples, block by block. Only one block's weights are on the device at a time.

A block is as much of the graph as fits in a budget, so a small model is one block, and nothing is cached.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, islice
from typing import Any

import onnx_ir as ir
import torch

from quantmill import ops
from quantmill.data import Batch
from quantmill.executor import TorchExecutor
from quantmill.executor.block_executor import BlockExecutor, in_place
from quantmill.executor.runner import Compute
from quantmill.graph.nodes import name_of
from quantmill.memory import trim_heap
from quantmill.progress import track
from quantmill.quantization import Plan
from quantmill.stages.blocks.cache import ActivationCache, activation_cache
from quantmill.stages.blocks.partition import needed_nodes, with_inner_nodes
from quantmill.stages.rng import repeatable

Hook = Callable[[str, Any, Batch], None]

BLOCK_BYTES = 1 << 27
_CACHE_BYTES = 1 << 28


@dataclass(frozen=True)
class _Block:
    names: frozenset[str]  # Those of the watched tensors that it computes.
    ends: tuple[str, ...]  # To compute these runs all of its nodes.
    carried: tuple[str, ...]  # What later blocks read.


def walk(
    plan: Plan,
    device: torch.device | str,
    batches: Callable[[], Iterable[Batch]],
    names: Collection[str],
    hook: Hook,
    quantized: bool = False,
    hook_bytes: Mapping[str, int] | None = None,
) -> Iterator[frozenset[str]]:
    """Call `hook` with each named tensor, in each batch and each iteration of a Loop. It must copy what it keeps.

    After each block, yield the names that are done. `hook_bytes` is what the hook holds for each name until then.
    """
    blocks = _partition(plan.model.ir.graph, set(names), hook_bytes or {})
    with activation_cache(_CACHE_BYTES) as cache:
        walker = _Walker(plan, device, batches, hook, quantized, cache)
        for block in blocks if len(blocks) == 1 else track(blocks, "Running blocks", len(blocks)):
            with torch.no_grad(), repeatable(device):
                walker.run(block, block is blocks[0])
            if len(blocks) > 1:
                trim_heap()
            yield block.names


class _Walker:
    def __init__(
        self,
        plan: Plan,
        device: torch.device | str,
        batches: Callable[[], Iterable[Batch]],
        hook: Hook,
        quantized: bool,
        cache: ActivationCache,
    ) -> None:
        self._plan, self._device, self._batches = plan, device, batches
        self._hook, self._quantized, self._cache = hook, quantized, cache
        self._inputs = {name_of(value) for value in plan.model.ir.graph.inputs}
        self._seen: list[Batch] = []  # With only the inner tensors that they feed.

    def run(self, block: _Block, is_first: bool) -> None:
        executor = BlockExecutor(self._plan, self._device)
        for index, batch in enumerate(self._batches() if is_first else self._seen):
            feed = batch.inputs if is_first else batch.inputs | self._cache[index]
            if is_first:
                inner = {name: value for name, value in feed.items() if name not in self._inputs}
                self._seen.append(replace(batch, inputs=inner))
            for name in sorted(block.names & feed.keys()):
                tensor = ops.to_torch(feed[name])
                self._hook(name, tensor.to(self._device) if isinstance(tensor, torch.Tensor) else tensor, batch)
            around = partial(self._around, executor, block.names - feed.keys(), feed.keys(), batch, {})
            # A fed tensor spares the nodes before it, and a named one may be among their inputs.
            named = sorted(block.names) if self._seen[index].inputs else []
            try:
                results = executor.run_through(around, feed, [*block.ends, *block.carried, *named])
            except Exception:
                if not is_first:  # Only a run from the model's inputs can tell a bad sample from a fault of ours.
                    whole = next(islice(self._batches(), index, None))
                    TorchExecutor(self._plan).run(whole.inputs, quantized=False)
                raise
            self._cache[index] = {name: results[name] for name in block.carried}
        executor.release()

    def _around(
        self,
        executor: BlockExecutor,
        names: Collection[str],
        fed: Collection[str],
        batch: Batch,
        reported: dict[ir.Value, Any],
        node: ir.Node,
        inputs: list[Any],
        compute: Compute,
    ) -> Sequence[Any]:
        for value, tensor in zip(node.inputs, inputs, strict=True):
            # A constant, or an input of a subgraph, has no producer, so its first consumer reports it.
            if value and value.name in names and value.producer() is None and reported.get(value) is not tensor:
                reported[value] = tensor
                self._hook(name_of(value), tensor, batch)
        compute = in_place(node, compute, fed)
        outputs = executor.compute_quantized(node, inputs, compute) if self._quantized else compute(inputs)
        for value, tensor in zip(node.outputs, outputs, strict=False):
            if value.name in names:
                self._hook(name_of(value), tensor, batch)
        return outputs


def _partition(graph: ir.Graph, names: set[str], hook_bytes: Mapping[str, int]) -> list[_Block]:
    """Nodes that no named tensor needs are left out."""
    if not names:
        return []
    inputs = {name_of(value) for value in graph.inputs}
    inner = names - inputs
    reports = {node: found for node in graph if (found := _reported_by(node, inner))}
    nodes, last_read = needed_nodes(graph, [name_of(value) for node in reports for value in node.outputs])
    sizes = [_weight_bytes(node) + sum(hook_bytes.get(name, 0) for name in reports.get(node, ())) for node in nodes]
    crossing = _crossing(nodes, inputs, last_read) if sum(sizes) > BLOCK_BYTES else []
    ends = _ends(sizes, [len(live) for live in crossing]) if crossing else []
    blocks, done = [], set[str]()
    for start, end in zip([-1, *ends], [*ends, len(nodes) - 1], strict=True):
        own = nodes[start + 1 : end + 1]
        found = (names & inputs).union(*(reports.get(node, ()) for node in own)) - done
        made = ([name_of(value) for value in node.outputs if value.name] for node in own)
        leaves = [outputs[0] for outputs in made if not any(0 <= last_read.get(name, -1) <= end for name in outputs)]
        blocks.append(_Block(frozenset(found), tuple(leaves), tuple(sorted(crossing[end])) if end in ends else ()))
        done |= found
    return blocks


def _reported_by(node: ir.Node, names: set[str]) -> set[str]:
    found = set[str]()
    for each in with_inner_nodes(node):
        unproduced = (value for value in each.inputs if value is not None and value.producer() is None)
        found.update(name_of(value) for value in (*each.outputs, *unproduced) if value.name in names)
    return found


def _weight_bytes(node: ir.Node) -> int:
    values = {value for each in with_inner_nodes(node) for value in each.inputs if value is not None}
    return sum(value.const_value.nbytes for value in values if value.const_value is not None)


def _crossing(nodes: list[ir.Node], inputs: set[str], last_read: Mapping[str, int]) -> list[set[str]]:
    """Return what is still to be read after each node. What follows from constants alone is computed again."""
    live, crossing = inputs & last_read.keys(), []
    for index, node in enumerate(nodes):
        if any(value is not None and value.name in live for value in (*node.inputs, *ops.outer_values(node))):
            live = live.union(map(name_of, node.outputs))
        live = {name for name in live if last_read.get(name, 0) > index}
        crossing.append(live)
    return crossing


def _ends(sizes: list[int], widths: list[int]) -> list[int]:
    """Return the last node of each block but the last: the narrowest place where it is at least half full."""
    totals, ends = list(accumulate(sizes)), list[int]()
    for index in range(1, len(sizes)):
        while (start := ends[-1] + 1 if ends else 0) < index and sizes[index]:
            before = totals[start] - sizes[start]
            if totals[index] - before <= BLOCK_BYTES or totals[index - 1] == before:
                break
            places = [place for place in range(start, index) if 2 * (totals[place] - before) >= BLOCK_BYTES]
            ends.append(min(reversed(places or [index - 1]), key=widths.__getitem__))
    return ends
