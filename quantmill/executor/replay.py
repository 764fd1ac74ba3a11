"""Runs a function from its lowered graph, as a CUDA graph on a GPU, once its inputs' shapes have come up twice."""

import logging
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from quantmill.executor.lowering import Function, lower

_MAX_GRAPHS = 8  # Text comes in many lengths, and each graph holds its constants.

_log = logging.getLogger("quantmill")


class Replay:
    """Wraps a function of nested tensors, whose other arguments are hashable and whose effects are all on `state`."""

    def __init__(self, function: Callable[..., Any], state: Iterable[Tensor] = (), obstacle: str | None = None) -> None:
        self._function, self._state = function, list(state)
        self._seen: set[Hashable] = set()
        self._runs: dict[Hashable, tuple[Function, Any]] = {}
        self.graphs: list[fx.GraphModule] = []
        self.obstacle = obstacle  # Why the function is not lowered.

    def __call__(self, *arguments: Any) -> Any:
        leaves, nesting = tree_flatten(arguments)
        if self.obstacle or not all(isinstance(leaf, Tensor | int | None) for leaf in leaves):
            return self._function(*arguments)
        key, inputs = (nesting, *map(_layout, leaves)), [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if key in self._runs:
            run, result_nesting = self._runs[key]
            with torch.no_grad():
                return tree_unflatten(run(*inputs), result_nesting)
        if key not in self._seen or len(self._runs) == _MAX_GRAPHS:
            self._seen.add(key)  # The first call also fills caches, and compiles kernels.
            return self._function(*arguments)
        return self._lowered(key, arguments, inputs)

    def _lowered(self, key: Hashable, arguments: Sequence[Any], inputs: list[Tensor]) -> Any:
        nestings = []

        def flat(*_: Tensor) -> list[Tensor]:
            results, nesting = tree_flatten(self._function(*arguments))
            nestings.append(nesting)
            return results

        results, graph = lower(flat, inputs, self._state)
        if isinstance(graph, str):
            self.obstacle = graph
            _log.debug("The interpreter runs this step, as %s.", graph)
        else:
            # One capture only, as each keeps the memory of a whole step.
            captures = not self.graphs and bool(inputs) and all(tensor.is_cuda for tensor in inputs)
            self.graphs.append(graph)
            self._runs[key] = (_captured(graph, inputs) if captures else graph), nestings[0]
        return tree_unflatten(results, nestings[0])


def _layout(leaf: Any) -> Hashable:
    return (leaf.shape, leaf.stride(), leaf.dtype, leaf.device) if isinstance(leaf, Tensor) else leaf


@torch.no_grad()
def _captured(graph: fx.GraphModule, inputs: Sequence[Tensor]) -> Function:
    """Capturing runs no kernel, so the state stays as it is."""
    slots, recording = [tensor.clone() for tensor in inputs], torch.cuda.CUDAGraph()
    try:
        # The thread that reads the next batch may pin memory meanwhile.
        with torch.cuda.device(slots[0].device), torch.cuda.graph(recording, capture_error_mode="thread_local"):
            results = graph(*slots)
    except RuntimeError as error:
        _log.debug("The step is not a CUDA graph: %s", error)
        return graph

    def replay(*tensors: Tensor) -> Sequence[Tensor]:
        for slot, tensor in zip(slots, tensors, strict=True):
            slot.copy_(tensor)
        recording.replay()
        return tree_map_only(Tensor, Tensor.clone, results)  # The next replay overwrites them.

    return replay
