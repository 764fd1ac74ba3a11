"""Which delegate each config gets."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from quantmill import ops
from quantmill.errors import InputError
from quantmill.executor import TorchQuantizeDelegate
from quantmill.numerics import NumberFormat
from quantmill.plugins import bind, blamed_on
from quantmill.quantization import Plan, Port, QuantableVariable, TensorQuantizationConfig
from quantmill.settings import TrainSettings
from quantmill.stages.training.adaround import AdaRoundDelegator
from quantmill.stages.training.lsq import LSQDelegator
from quantmill.stages.training.pact import PACTFakeQuantize

Delegates = dict[TensorQuantizationConfig, TorchQuantizeDelegate]
Groups = Mapping[TensorQuantizationConfig, list[Port]]


_ROUNDING_PENALTY = 30.0  # Shared out over the weights.


def delegates_for(plan: Plan, groups: Groups, ports: Iterable[Port], settings: TrainSettings) -> Delegates:
    """Return one delegate for each of `groups`, and one for each bias among `ports`."""
    variables = {
        root: plan.variable(next(port.value for port in members if port.config is root))
        for root, members in groups.items()
        if root.fixed_range is None and not root.policy.dynamic
    }
    weights = sum(variable.value.numel() for variable in variables.values() if variable.is_parameter)
    activations = sum(not variable.is_parameter for variable in variables.values())
    delegates: Delegates = {}
    for root, variable in variables.items():
        kind, members = "weights" if variable.is_parameter else "activations", groups[root]
        choice = settings.delegate(kind)
        if choice == "none" or (variable.is_parameter and _is_embedding(members)):
            delegates |= {port.config: _Fixed(port.value.is_initializer()) for port in members}
            continue
        delegate: TorchQuantizeDelegate
        if not isinstance(choice, str):
            delegate = _own(f"train.{kind}", choice, root, variable)
        elif choice == "pact" and root.policy.axis is None:
            delegate = PACTFakeQuantize(root, decay=settings.clip_penalty / activations)
        elif choice == "adaround" and root.policy.format is NumberFormat.INTEGER and _quantizes_one_tensor(members):
            delegate = AdaRoundDelegator(root, variable, _ROUNDING_PENALTY / weights)
        else:
            delegate = LSQDelegator(root, variable)
        delegates |= dict.fromkeys((port.config for port in members), delegate)
    for port in filter(_is_own_bias, ports if settings.delegate("weights") != "none" else ()):
        delegates[port.config] = LSQDelegator(port.config, plan.variable(port.value))
    return delegates


class _Fixed(TorchQuantizeDelegate):
    """Learns nothing. A constant is quantized once, and not in every step."""

    def __init__(self, is_constant: bool) -> None:
        super().__init__()
        self._is_constant = is_constant
        self._quantized: torch.Tensor | None = None

    def forward(self, tensor: torch.Tensor, config: TensorQuantizationConfig) -> torch.Tensor:
        if not self._is_constant:
            return config.fake_quantize(tensor)
        if self._quantized is None:
            self._quantized = config.fake_quantize(tensor)
        return self._quantized


def _own(
    key: str, choice: Mapping[str, Any], config: TensorQuantizationConfig, variable: QuantableVariable
) -> TorchQuantizeDelegate:
    path = choice["_target_"]
    with blamed_on(f"The delegate {path}"):
        delegate = bind(key, choice)(config, variable)
    if not isinstance(delegate, TorchQuantizeDelegate):
        raise InputError(f"{key}._target_ is {path}, which makes no delegate. Subclass TorchQuantizeDelegate.")
    return delegate


def _is_embedding(ports: list[Port]) -> bool:
    """A few hundred samples meet too few of an embedding's rows to train it."""
    return any(port.node.op_type == "Gather" for port in ports)


def _quantizes_one_tensor(ports: list[Port]) -> bool:
    return len({port.value for port in ports if port.config.rounds}) == 1


def _is_own_bias(port: Port) -> bool:
    if not port.value.is_initializer() or len(port.value.uses()) != 1:
        return False
    return ops.roles_of(port.node)[port.node.inputs.index(port.value)] is ops.Role.BIAS
