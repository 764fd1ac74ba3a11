"""A plan as an `nn.Module`, for QAT in a loop of the user's own."""

from typing import Any

import torch
from torch import nn

from quantmill.errors import InputError, require_choice
from quantmill.executor import TorchExecutor
from quantmill.graph.nodes import name_of
from quantmill.quantization import Plan, State
from quantmill.settings import TrainSettings
from quantmill.stages.edits import settle_edits
from quantmill.stages.training.methods import separate_delegates
from quantmill.stages.training.unit import move_plan


class QuantizedModule(nn.Module):
    """The fake-quantized model. Its parameters are the weights, biases, scales and zero points of a plan's copy."""

    def __init__(self, plan: Plan, method: str = "lsq") -> None:
        super().__init__()
        require_choice("The method of to_module", method, ["lsq", "pact"])
        self._source, self._plan = plan, plan.copy()
        settle_edits(self._plan)
        if waiting := [config.id for _, _, config in self._plan.ports() if config.state is State.INITIAL]:
            raise InputError(f"{waiting[0]} has no scale to start from. Calibrate the plan, or call its activate().")
        self._by_config = separate_delegates(self._plan, method)
        self._delegates = list(dict.fromkeys(self._by_config.values()))
        self.quantizers = nn.ModuleDict()
        first_configs = {delegate: config for config, delegate in reversed(self._by_config.items())}
        for delegate in self._delegates:
            name = first_configs[delegate].id.replace(".", "/")  # Torch allows no dot in a name.
            while name in self.quantizers:
                name += "_"
            self.quantizers[name] = delegate
        self._executor: TorchExecutor | None = None
        self._awaits_backward = False

    def forward(self, *inputs: Any, **named: Any) -> Any:
        """Take the graph's inputs in order or by name. Return its output, or a tuple of several."""
        names = [name_of(value) for value in self._plan.model.ir.graph.inputs]
        feed = dict(zip(names, inputs, strict=False)) | named
        if feed.keys() != set(names) or len(inputs) + len(named) != len(names):
            raise TypeError(f"The model takes {', '.join(names)}, each once, in that order or by name.")
        executor = self._on_own_device()
        if not self._awaits_backward:  # Settling writes in place, which would spoil a graph that is still needed.
            for delegate in self._delegates:
                delegate.settle()
        outputs = tuple(executor.run_through(executor.compute_quantized, feed).values())
        for output in outputs:
            if isinstance(output, torch.Tensor) and output.requires_grad:
                self._awaits_backward = True
                output.register_hook(self._on_backward)
        return outputs[0] if len(outputs) == 1 else outputs

    def parameter_groups(
        self, weight_rate: float = TrainSettings.weight_rate, scale_rate: float = TrainSettings.scale_rate
    ) -> list[dict[str, Any]]:
        """Return groups for Adam, each with a learning rate in its tensor's own unit. One rate cannot suit all.

        Args:
            weight_rate: As `train.weight_rate`, in quantization steps.
            scale_rate: As `train.scale_rate`, as a share of the scale.
        """
        self._on_own_device()
        return [
            {"params": [tensor], "lr": float(torch.as_tensor(size).detach().median())}
            for delegate in self._delegates
            for tensor, size in zip(
                delegate.trainable_tensors(), delegate.step_sizes(weight_rate, scale_rate), strict=True
            )
        ]

    def finalize(self) -> Plan:
        """Write what was learned to the plan that made this module, and return that. Training may go on."""
        if diverged := [name for name, tensor in self.named_parameters() if not tensor.isfinite().all()]:
            raise InputError(
                f"Training diverged: {diverged[0]} is not finite. The plan is unchanged. Make a new module, and "
                "take the learning rates of its parameter_groups(), or lower ones."
            )
        for delegate in self._delegates:
            delegate.finalize()
        learned = self._plan.copy()
        move_plan(learned, "cpu")
        roots = {root.id: root for root in learned.groups() if root.scale is not None}
        for root in self._source.groups():
            if root.id in roots:
                root.activate(*roots[root.id].encoding())
        self._source.tuned.update(learned.tuned)
        self._executor, self._awaits_backward, self._source._awaits_finalize = None, False, False
        return self._source

    def _on_backward(self, gradient: torch.Tensor) -> None:
        self._awaits_backward, self._source._awaits_finalize = False, True

    def _on_own_device(self) -> TorchExecutor:
        """`to()` moves only the parameters. The constants and the fixed scales follow here."""
        device = next(self.parameters(), torch.empty(0)).device
        if self._executor is None or self._executor.device != device:
            move_plan(self._plan, device)
            self._executor, self._awaits_backward = TorchExecutor(self._plan, device), False
            for config, delegate in self._by_config.items():
                self._executor.register_quantize_delegate(config, delegate)
        return self._executor
