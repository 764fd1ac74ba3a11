"""Which delegate each config gets."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import torch

from quantmill import ops
from quantmill.errors import InputError
from quantmill.executor import TorchQuantizeDelegate
from quantmill.numerics import NumberFormat, fused_fake_quantize
from quantmill.plugins import bind, blamed_on
from quantmill.quantization import Plan, Port, QuantableVariable, State, TensorQuantizationConfig
from quantmill.settings import TrainSettings
from quantmill.stages.training.flat import FlatAdaRound, FlatBiases, FlatScales, FlatWeights, row_policy
from quantmill.stages.training.lsq import LSQDelegator
from quantmill.stages.training.pact import PACTFakeQuantize

Delegates = dict[TensorQuantizationConfig, TorchQuantizeDelegate]
Groups = Mapping[TensorQuantizationConfig, list[Port]]


_ROUNDING_PENALTY = 30.0  # Shared out over the weights.
_COARSE_QMAX = 12


def delegates_for(plan: Plan, groups: Groups, ports: Iterable[Port], settings: TrainSettings) -> Delegates:
    """Return the delegates of `groups`, and of the biases among `ports`. Most configs share a flat one."""
    variables, delegates = _trainable(plan, groups, settings)
    weights = sum(variable.value.numel() for variable in variables.values() if variable.is_parameter)
    activations = sum(not variable.is_parameter for variable in variables.values())
    alike: dict[Hashable, dict[TensorQuantizationConfig, QuantableVariable]] = defaultdict(dict)
    by_root: Delegates = {}
    for root, variable in variables.items():
        kind = "weights" if variable.is_parameter else "activations"
        if not isinstance(choice := settings.delegate(kind), str):
            by_root[root] = _own(f"train.{kind}", choice, root, variable)
        elif _is_fine_input(root, groups[root]):
            by_root[root] = _Fixed(is_constant=False)
        elif choice == "pact" and root.policy.axis is None:
            by_root[root] = PACTFakeQuantize(root, decay=settings.clip_penalty / activations)
        elif root.state is not State.ACTIVATED or (variable.is_parameter and not _quantizes_one_tensor(groups[root])):
            by_root[root] = LSQDelegator(root, variable)
        else:
            alike[row_policy(root.policy) if variable.is_parameter else None][root] = variable
    for rows, members in alike.items():
        delegate: TorchQuantizeDelegate
        if rows is None:
            delegate = FlatScales(members, [port for root in members for port in groups[root]])
        elif settings.delegate("weights") == "adaround" and next(iter(members)).policy.format is NumberFormat.INTEGER:
            delegate = FlatAdaRound(members, _ROUNDING_PENALTY / weights, settings.steps)
        else:
            delegate = FlatWeights(members, _weight_rate_factor(plan))
        by_root |= dict.fromkeys(members, delegate)
    delegates |= {port.config: delegate for root, delegate in by_root.items() for port in groups[root]}
    if biases := {port.config: plan.variable(port.value) for port in ports if _is_own_bias(port)}:
        delegates |= dict.fromkeys(biases, FlatBiases(biases, settings.delegate("weights") != "none"))
    return delegates


def separate_delegates(plan: Plan, method: str) -> Delegates:
    """Return a delegate for each group and each bias, whose parameters a user's optimizer can tell apart."""
    groups, settings = plan.groups(), TrainSettings(method)
    variables, delegates = _trainable(plan, groups, settings)
    for root, variable in variables.items():
        clips = method == "pact" and not variable.is_parameter and root.policy.axis is None
        delegate = PACTFakeQuantize(root) if clips else LSQDelegator(root, variable)
        delegates |= dict.fromkeys((port.config for port in groups[root]), delegate)
    biases = filter(_is_own_bias, plan.ports())
    return delegates | {port.config: LSQDelegator(port.config, plan.variable(port.value)) for port in biases}


def _trainable(
    plan: Plan, groups: Groups, settings: TrainSettings
) -> tuple[dict[TensorQuantizationConfig, QuantableVariable], Delegates]:
    """Return the roots that train, and delegates for those that are fixed."""
    variables, fixed = {}, Delegates()
    for root, members in groups.items():
        if root.fixed_range is None and not root.policy.dynamic:
            variable = plan.variable(next(port.value for port in members if port.config is root))
            choice = settings.delegate("weights" if variable.is_parameter else "activations")
            if choice == "none" or (variable.is_parameter and _is_embedding(members)):
                fixed |= {port.config: _Fixed(port.value.is_initializer()) for port in members}
            else:
                variables[root] = variable
    return variables, fixed


class _Fixed(TorchQuantizeDelegate):
    """Learns nothing. A constant is quantized once, and not in every step."""

    def __init__(self, is_constant: bool) -> None:
        super().__init__()
        self._is_constant = is_constant
        self._quantized: torch.Tensor | None = None

    def forward(self, tensor: torch.Tensor, config: TensorQuantizationConfig) -> torch.Tensor:
        if not self._is_constant:
            return fused_fake_quantize(tensor, *config.encoding(), config.policy) if tensor.numel() else tensor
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


def _weight_rate_factor(plan: Plan) -> float:
    """Where even the coarsest weights have fine steps, they must move by more of them to make a difference."""
    policies = [root.policy for root, ports in plan.groups().items() if ports[0].value.is_initializer()]
    qmax = min((policy.qmax for policy in policies if policy.format is NumberFormat.INTEGER), default=0)
    return max(qmax / _COARSE_QMAX, 1)


def _is_fine_input(root: TensorQuantizationConfig, ports: list[Port]) -> bool:
    """Its scale has little to gain, and would cost a backward pass through the first layer, on the largest tensor."""
    return root.policy.bits >= 8 and all(port.value.is_graph_input() for port in ports)


def _quantizes_one_tensor(ports: list[Port]) -> bool:
    return len({port.value for port in ports if port.config.rounds}) == 1


def _is_own_bias(port: Port) -> bool:
    if not port.value.is_initializer() or len(port.value.uses()) != 1:
        return False
    return ops.roles_of(port.node)[port.node.inputs.index(port.value)] is ops.Role.BIAS
