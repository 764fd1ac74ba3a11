"""Gives a plan the scales of a source that held QDQ nodes, wherever the target's number formats can hold them."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from quantmill.graph.nodes import name_of
from quantmill.graph.passes.qdq_removal import SourceEncoding
from quantmill.numerics import NumberFormat, Policy, along, fake_quantize, scale_from_range, valid_scale
from quantmill.quantization import Plan, Port, TensorQuantizationConfig

Encoding = tuple[torch.Tensor, torch.Tensor]

_TOLERANCE = 0.02  # Of a step. Float32 rounds a 16-bit weight by less.
_PROBED = 16


def source_encodings(plan: Plan) -> dict[TensorQuantizationConfig, Encoding]:
    """Return a scale and zero point for each group that can keep the source's."""
    weights = [known for known in plan.model.encodings if known.is_weight]
    activations = {known.tensor: known for known in plan.model.encodings if not known.is_weight}
    found: dict[TensorQuantizationConfig, Encoding | None] = {}
    for root, ports in plan.groups().items() if plan.model.encodings else ():
        policy, value = root.policy, next(port.value for port in ports if port.config is root)
        if policy.format is not NumberFormat.INTEGER or policy.dynamic or root.fixed_range:
            continue
        if value.is_initializer():
            found[root] = _of_weight(plan.variable(value).value, policy, weights)
        else:
            found[root] = _of_activations(ports, policy, activations)
    return {root: encoding for root, encoding in found.items() if encoding is not None}


def has_source_weights(plan: Plan) -> bool:
    """Return whether every weight keeps the source's scale."""
    kept = source_encodings(plan)
    weights = [root for root, ports in plan.groups().items() if ports[0].value.is_initializer()]
    return bool(kept) and all(root in kept for root in weights)


def takeover_notes(plan: Plan) -> list[str]:
    if not plan.model.encodings:
        return []
    kept, total = len(source_encodings(plan)), len(plan.groups())
    rest = " The others are calibrated: the source has none, or the target cannot use them." * (kept < total)
    return [f"{kept} of {total} scales are taken over from the source.{rest}"]


def _of_weight(weight: torch.Tensor, policy: Policy, candidates: Sequence[SourceEncoding]) -> Encoding | None:
    """By content, as loading renames and transposes weights: the first scale that quantizes this one without error."""
    shape = [] if policy.axis is None else [weight.shape[policy.axis]]
    if policy.block_size is not None:
        return None
    corner = weight[tuple(slice(None if axis == policy.axis else _PROBED) for axis in range(weight.ndim))]
    for known in (known for known in candidates if len(known.scale) in (1, *shape)):
        scale = torch.tensor(known.scale).squeeze().expand(shape).clone()
        zero_point = _zero_point(known, policy).expand(shape).clone()
        if not torch.equal(valid_scale(scale, policy), scale):
            continue
        if _is_exact(corner, scale, zero_point, replace(policy, pairs=None)) and _is_exact(
            weight, scale, zero_point, policy
        ):
            return scale, zero_point
    return None


def _is_exact(weight: torch.Tensor, scale: torch.Tensor, zero_point: torch.Tensor, policy: Policy) -> bool:
    error = (fake_quantize(weight, scale, zero_point, policy) - weight).abs()
    return bool((error <= _TOLERANCE * along(scale, weight, policy)).all())


def _zero_point(known: SourceEncoding, policy: Policy) -> torch.Tensor:
    shifted = (torch.tensor(known.zero_point).squeeze().float() - known.qmin + policy.qmin).clamp(max=policy.qmax)
    return torch.zeros_like(shifted) if policy.symmetric else shifted


def _of_activations(ports: Sequence[Port], policy: Policy, by_name: dict[str, SourceEncoding]) -> Encoding | None:
    """With fewer bits than the source's, its range would be too wide."""
    known = [by_name[name] for name in {name_of(port.value) for port in ports} if name in by_name]
    if not known or any(len(item.scale) > 1 or (item.qmax - item.qmin).bit_length() > policy.bits for item in known):
        return None
    low = min((item.qmin - item.zero_point[0]) * item.scale[0] for item in known)
    high = max((item.qmax - item.zero_point[0]) * item.scale[0] for item in known)
    scale, zero_point = scale_from_range(torch.tensor(low), torch.tensor(high), policy)
    widest = torch.tensor(max(item.scale[0] for item in known))
    # A range is a rounded product, and a symmetric type may lack the source's lowest value.
    is_same = abs(scale / widest - 1) < 0.01 and torch.equal(valid_scale(widest, policy), widest)
    return widest if is_same else scale, zero_point
