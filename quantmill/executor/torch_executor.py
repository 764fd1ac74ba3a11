"""The simulation: a graph run in torch, fake-quantized where its plan says."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import onnx_ir as ir
import torch

from quantmill import ops
from quantmill.errors import is_out_of_memory
from quantmill.executor.delegate import TorchQuantizeDelegate
from quantmill.executor.float32 import full_float32
from quantmill.executor.parameters import Parameters
from quantmill.executor.runner import Compute, GraphRunner, Interceptor, compute_plainly
from quantmill.graph import PreparedModel
from quantmill.graph.analysis.equivalence import require_runnable
from quantmill.graph.nodes import name_of
from quantmill.quantization import Plan, TensorQuantizationConfig


class TorchExecutor:
    """Runs a plan's graph in torch with fake quantization. It is differentiable and re-entrant.

    Args:
        subject: A plan, as from `quantmill.prepare`. A bare model runs in float.
        device: Where to compute.
    """

    def __init__(self, subject: Plan | PreparedModel, device: torch.device | str = "cpu") -> None:
        self.plan = subject if isinstance(subject, Plan) else Plan(subject, {}, {})
        self.device = torch.device(device)
        self._delegates: dict[TensorQuantizationConfig, TorchQuantizeDelegate] = {}
        self._configs = {config for operation in self.plan.operations.values() for config in operation}
        self._quantized_parameters = self.plan.rounded_parameters()
        self._parameters = self._make_parameters()
        self._runner = GraphRunner(self.plan.model.ir, self.device, self._parameters)

    def run(
        self, feed: Mapping[str, Any], outputs: Sequence[str] | None = None, *, quantized: bool = True
    ) -> dict[str, Any]:
        """Return tensors by name.

        Args:
            feed: Arrays or tensors by name. Feed intermediate tensors to run only the nodes after them.
            outputs: The tensors to return. By default, the graph's outputs.
            quantized: False runs the float model.
        """
        with full_float32():
            return self.run_through(self.compute_quantized if quantized else compute_plainly, feed, outputs)

    def run_through(
        self, around: Interceptor, feed: Mapping[str, Any], outputs: Sequence[str] | None = None
    ) -> dict[str, Any]:
        """As `run`, but `around(node, inputs, compute)` gives each node's outputs. `compute` is the float op."""
        names = [name_of(value) for value in self.plan.model.ir.graph.outputs] if outputs is None else outputs
        tensors = {name: self._placed(ops.to_torch(value)) for name, value in feed.items()}
        try:
            return dict(zip(names, self._runner.run(tensors, names, around), strict=True))
        except Exception as error:
            if not is_out_of_memory(error):
                self._blame_if_invalid(feed)
            raise

    def compute_quantized(self, node: ir.Node, inputs: Sequence[Any], compute: Compute) -> Sequence[Any]:
        """The interceptor that fake-quantizes a node's inputs and outputs."""
        operation = self.plan.operations.get(name_of(node))
        if operation is None:
            pairs = zip(node.inputs, inputs, strict=True)
            return compute(
                [it if value in self._quantized_parameters else self._tuned(value, it) for value, it in pairs]
            )
        ports = zip(node.inputs, inputs, operation.inputs, strict=True)
        results = compute([self._quantized_input(*port) for port in ports])
        return [self._fake_quantize(tensor, config) for tensor, config in zip(results, operation.outputs, strict=False)]

    def register_quantize_delegate(self, config: TensorQuantizationConfig, delegate: TorchQuantizeDelegate) -> None:
        """Let `delegate` quantize in place of `config`, an input or output of one of `plan.operations`."""
        _require_type(config, TensorQuantizationConfig)
        _require_type(delegate, TorchQuantizeDelegate)
        if self.plan.operations and config not in self._configs:
            raise ValueError(f"{config.id} belongs to another plan, or to a copy. Take it from this executor's `plan`.")
        self._delegates[config] = delegate

    def remove_quantize_delegate(self, config: TensorQuantizationConfig) -> TorchQuantizeDelegate | None:
        """Unregister the delegate of `config`, and return it if there was one."""
        _require_type(config, TensorQuantizationConfig)
        return self._delegates.pop(config, None)

    @contextmanager
    def delegating(self, delegates: Mapping[TensorQuantizationConfig, TorchQuantizeDelegate]) -> Iterator[None]:
        """Register `delegates`, by config, within a `with` block. The earlier ones are restored after it."""
        earlier = dict(self._delegates)
        try:
            for config, delegate in delegates.items():
                self.register_quantize_delegate(config, delegate)
            yield
        finally:
            self._delegates = earlier

    def _blame_if_invalid(self, feed: Mapping[str, Any]) -> None:
        """Torch's errors do not tell a bad sample from a fault of ours. Whether the runtime fails too does."""
        model = self.plan.model.ir
        is_on_host = all(getattr(value, "is_cpu", True) for value in feed.values())  # A failed GPU may be unreadable.
        if is_on_host and feed.keys() == {value.name for value in model.graph.inputs}:
            require_runnable(model, {name: ops.to_numpy(value) for name, value in feed.items()})

    def _make_parameters(self) -> Parameters:
        # On the CPU, a large model's weights are mapped from their file for one op at a time.
        return Parameters(self.device, keeps=self.device.type != "cpu" or not self.plan.model.is_large)

    def _quantized_input(self, value: ir.Value | None, tensor: Any, config: TensorQuantizationConfig) -> Any:
        return self._fake_quantize(self._tuned(value, tensor), config)

    def _fake_quantize(self, tensor: Any, config: TensorQuantizationConfig) -> Any:
        if config in self._delegates and config.rounds:
            return self._delegates[config](tensor, config)
        return config.fake_quantize(tensor)

    def _tuned(self, value: ir.Value | None, tensor: Any) -> Any:
        tuned = None if value is None else self.plan.tuned.get(name_of(value))
        return tensor if tuned is None else tuned.to(self.device, tensor.dtype)

    def _placed(self, value: Any) -> Any:
        return value.to(self.device) if isinstance(value, torch.Tensor) else value


def _require_type(given: object, expected: type) -> None:
    if not isinstance(given, expected):
        raise TypeError(f"Expected a {expected.__name__}, not {type(given).__name__}.")
