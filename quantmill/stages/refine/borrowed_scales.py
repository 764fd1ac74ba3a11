"""Gives a plan that was dispatched anew the scales of an earlier one for the same model, where they still apply."""

import dataclasses

from quantmill.graph.nodes import name_of
from quantmill.numerics import Policy
from quantmill.quantization import Plan, Port, State, TensorQuantizationConfig
from quantmill.stages.attribution import fusions
from quantmill.stages.calibration.statistics import quantized_activations


def borrow_activations(plan: Plan, donor: Plan) -> None:
    inside_kernels = {host.outputs[0] for host in fusions(donor).values()}  # Their scale fits what comes out.
    # Where a tensor has both, the static scale wins: the dynamic one is for a kernel that has no other.
    groups = sorted(donor.groups().items(), key=lambda group: not group[0].policy.dynamic)
    offered = {
        (name_of(port.value), _format(root.policy)): root
        for root, ports in groups
        for port in ports
        if port.value not in inside_kernels and root.fixed_range is None
    }
    for root, ports in plan.groups().items():
        sources = {offered.get((name, _format(root.policy))) for name in quantized_activations(ports)}
        source = sources.pop() if len(sources) == 1 else None
        if source is not None and root.state is State.INITIAL and _can_take(root, ports, source.policy):
            root.policy = source.policy
            root.activate(source.scale, source.offset)


def _format(policy: Policy) -> Policy:
    return dataclasses.replace(policy, dynamic=False, symmetric=True)


def _can_take(root: TensorQuantizationConfig, ports: list[Port], policy: Policy) -> bool:
    if policy.dynamic:
        return all(port.config.may_be_dynamic for port in ports)
    return root.fixed_range is None and not root.policy.dynamic and (policy.symmetric or not root.policy.symmetric)
