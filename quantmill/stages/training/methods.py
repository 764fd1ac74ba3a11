"""Which delegate each config gets."""

from quantmill import ops
from quantmill.executor import TorchQuantizeDelegate
from quantmill.quantization import Plan, Port, TensorQuantizationConfig
from quantmill.settings import TrainSettings
from quantmill.stages.training.lsq import LSQDelegator
from quantmill.stages.training.pact import PACTFakeQuantize


def delegates_for(plan: Plan, settings: TrainSettings) -> dict[TensorQuantizationConfig, TorchQuantizeDelegate]:
    """Return one delegate for each group and each bias. PACT is for activations, so weights learn by LSQ either way."""
    delegates: dict[TensorQuantizationConfig, TorchQuantizeDelegate] = {}
    for root, ports in plan.groups().items():
        if root.fixed_range is not None or root.policy.dynamic:
            continue
        variable = plan.variable(next(port.value for port in ports if port.config is root))
        if settings.method == "pact" and not variable.is_parameter:
            delegate: TorchQuantizeDelegate = PACTFakeQuantize(root, decay=settings.clip_penalty)
        else:
            delegate = LSQDelegator(root, variable)
        delegates |= dict.fromkeys((port.config for port in ports), delegate)
    for port in filter(_is_own_bias, plan.ports()):
        delegates[port.config] = LSQDelegator(port.config, plan.variable(port.value))
    return delegates


def _is_own_bias(port: Port) -> bool:
    if not port.value.is_initializer() or len(port.value.uses()) != 1:
        return False
    return ops.roles_of(port.node)[port.node.inputs.index(port.value)] is ops.Role.BIAS
