"""Lowers a function of tensors to one `torch.fx` graph of ATen ops, by recording a real call.

What depends on shapes and constants alone is folded. Torch's `make_fx` would take a `.tolist()` or a `.numpy()` of real
data for a constant too, so it cannot tell whether its graph is right for the next batch.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakTensorKeyDictionary

Function = Callable[..., Sequence[Tensor]]

_aten = torch.ops.aten
_HOST_READS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__}  # They bypass the dispatcher.


def lower(
    function: Function, inputs: Sequence[Tensor], state: Iterable[Tensor] = ()
) -> tuple[Sequence[Tensor], fx.GraphModule | str]:
    """Call `function(*inputs)`. Return its results, with the graph for inputs of this layout or why there is none.

    `state` holds every other tensor whose values change, in the function or between its calls. The graph reads and
    writes those in place. It includes any backward pass, so it runs without autograd.
    """
    recorder = _Recorder(inputs, state)
    with _HostReads(recorder), recorder:
        results = function(*inputs)
    return results, recorder.finished(results)


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: Sequence[Tensor], state: Iterable[Tensor]) -> None:
        super().__init__()
        self._graph, self._root, self._nodes = fx.Graph(), torch.nn.Module(), WeakTensorKeyDictionary()
        self.obstacle: str | None = None
        self._state = set(map(_memory, state))
        self._varying = self._state | set(map(_memory, inputs))
        self._scratch: set[object] = set()  # Folded results that the graph does not hold yet.
        for index, tensor in enumerate(inputs):
            self._nodes[tensor] = self._graph.placeholder(f"input_{index}")
        if len(self._nodes) < len(inputs):
            self.obstacle = "one tensor is given for two inputs"

    def varies(self, tensor: Tensor) -> bool:
        return _memory(tensor) in self._varying

    def __torch_dispatch__(self, op: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = op(*arguments, **(keywords := keywords or {}))
        if self.obstacle is None:
            self._record(op, arguments, keywords, result)
        return result

    def _record(self, op: Any, arguments: Any, keywords: dict[str, Any], result: Any) -> None:
        read, written = _tensors((arguments, keywords)), set(map(_memory, _written(op, arguments, keywords)))
        if torch.Tag.nondeterministic_seeded not in op.tags and not any(map(self.varies, read)):
            if not written <= self._scratch:
                self.obstacle = f"{op} changes a constant"
            self._scratch |= set(map(_memory, _tensors(result))) - set(map(_memory, read))
        elif not written <= self._varying:
            self.obstacle = f"{op} writes data into a constant"
        elif _depends_on_values(op, read):
            self.obstacle = f"{op} makes a number or a shape of the data"
        else:
            node_arguments, node_keywords = tree_map_only(Tensor, self._node, (arguments, keywords))
            is_alias = op in (_aten.detach.default, _aten.alias.default)
            node = node_arguments[0] if is_alias else self._graph.call_function(op, node_arguments, node_keywords)
            self._bind(result, node)

    def _bind(self, result: Any, node: fx.Node) -> None:
        if isinstance(result, Tensor):
            self._nodes[result] = node
            self._varying.add(_memory(result))
        elif isinstance(result, tuple | list):
            for index, item in enumerate(result):
                self._bind(item, self._graph.call_function(operator.getitem, (node, index)))

    def _node(self, tensor: Tensor) -> fx.Node:
        if tensor not in self._nodes:
            if self.varies(tensor) and _memory(tensor) not in self._state:
                self.obstacle = "a tensor was made outside of torch's dispatcher"
            self._scratch.discard(_memory(tensor))
            setattr(self._root, name := f"held_{len(self._graph.nodes)}", tensor.detach())
            self._nodes[tensor] = self._graph.get_attr(name)
        return self._nodes[tensor]

    def finished(self, results: Sequence[Tensor]) -> fx.GraphModule | str:
        if self.obstacle is None and not all(isinstance(result, Tensor | None) for result in results):
            self.obstacle = "a result is not a tensor"
        if self.obstacle is None:
            self._graph.output(tree_map_only(Tensor, self._node, tuple(results)))
            self._graph.eliminate_dead_code()
        return self.obstacle or fx.GraphModule(self._root, self._graph)


class _HostReads(TorchFunctionMode):
    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function in _HOST_READS and self._recorder.varies(arguments[0]):
            self._recorder.obstacle = self._recorder.obstacle or f"{function.__name__}() reads data on the host"
        return function(*arguments, **keywords or {})


def _memory(tensor: Tensor) -> object:
    """Return a key that a tensor shares with its views."""
    return id(tensor) if tensor.is_mkldnn else StorageWeakRef(tensor.untyped_storage())


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _written(op: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> list[Tensor]:
    formals = op._schema.arguments
    given = dict(zip((formal.name for formal in formals), arguments, strict=False)) | keywords
    return _tensors([given.get(formal.name) for formal in formals if formal.is_write])


def _depends_on_values(op: Any, read: list[Tensor]) -> bool:
    if op is _aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in read[1:])
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags
