"""Every tensor of a plan as a row of the report's table, and the spread of one tensor's values."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from quantmill.graph.analysis.operands import stored_weight
from quantmill.graph.nodes import name_of
from quantmill.numerics import NumberFormat, Policy
from quantmill.quantization import Plan, Platform, State, TensorQuantizationConfig
from quantmill.stages.attribution import fusions
from quantmill.stages.calibration.histogram import Histogram

_BARS = 48
_BULK = 0.99


def configs_by_tensor(plan: Plan) -> dict[str, TensorQuantizationConfig]:
    """Return the config that says most of each tensor: the narrowest that quantizes it, or else one that covers it."""
    found = defaultdict(list)
    for _, value, config in plan.ports():
        if config.state is not State.FP32:
            found[name_of(stored_weight(value) or value)].append(config)
    return {name: min(own, key=lambda item: (not item.rounds, item.policy.bits)) for name, own in found.items()}


def tensor_table(plan: Plan, sqnrs: Mapping[str, float], costs: Mapping[str, float]) -> dict[str, list[Any]]:
    """A row is [name, the place of its op in "ops", kind, format, low, high, SQNR there, SQNR that it alone leaves]."""
    configs, nodes = configs_by_tensor(plan), list(plan.model.ir.graph.all_nodes())
    fused = {host.outputs[0] for host in fusions(plan).values()}
    rows: dict[str, list[Any]] = {}
    for place, node in enumerate(nodes):
        for value in (*(value for value in node.inputs if value and value.producer() is None), *node.outputs):
            name, is_exact = name_of(value), plan.platforms[name_of(node)] is Platform.SHAPE
            if name and name not in rows:
                config = None if value in fused else configs.get(name)
                low, high = (config and clip_range(config)) or (None, None)
                held = "fused" if value in fused else _held_as(value, config, is_exact)
                rows[name] = [name, place, _kind(value, config), held, low, high, sqnrs.get(name), costs.get(name)]
    return {"ops": [[name_of(node), node.op_type] for node in nodes], "rows": list(rows.values())}


def _kind(value: ir.Value, config: TensorQuantizationConfig | None) -> str:
    if value.is_initializer():
        if stored_weight(value):
            return "weight"
        return "bias" if config and config.derived_from else "constant"
    return "input" if value.producer() is None else "activation"


def _held_as(value: ir.Value, config: TensorQuantizationConfig | None, is_exact: bool) -> str:
    if config is not None:
        return format_of(config.policy)
    if isinstance(value.type, ir.TensorType):
        return "float" if value.type.dtype.is_floating_point() else "exact"
    return "exact" if is_exact else "float"


def format_of(policy: Policy) -> str:
    number = f"{'' if policy.signed else 'u'}int{policy.bits}" if policy.format is NumberFormat.INTEGER else "fp8"
    if policy.block_size:
        return f"{number} by {policy.block_size}"
    if policy.dynamic:
        return f"{number} dynamic"
    return number if policy.axis is None else f"{number} by channel"


def clip_range(config: TensorQuantizationConfig) -> tuple[float, float] | None:
    """Return the values beyond which the config clips: the widest of them, where it has many scales."""
    if config.policy.dynamic or config.derived_from or config.scale is None:
        return None
    scale, zero_point = (part.numpy(force=True).astype(np.float64) for part in config.encoding())
    low, high = ((config.policy.qmin - zero_point) * scale).min(), ((config.policy.qmax - zero_point) * scale).max()
    return (_short(low), _short(high)) if np.isfinite(high - low) else None


def spread_of(histogram: Histogram, config: TensorQuantizationConfig) -> dict[str, Any] | None:
    """Return even bars over the tensor's values, and how those sit in the config's range."""
    if not len(histogram.bins) or histogram.low == histogram.high:
        return None
    left, right, counts = (part.numpy() for part in histogram.intervals())
    middles, shares = (left + right) / 2, counts / counts.sum()
    bars, _ = np.histogram(middles, _BARS, (histogram.low, histogram.high), weights=shares)
    clip, policy = clip_range(config), config.policy
    spread = {"low": histogram.low, "high": histogram.high, "shares": list(map(_short, bars)), "clip": clip}
    if clip is None or policy.axis is not None or policy.format is not NumberFormat.INTEGER:
        return spread | {"scales": None if config.scale is None else config.scale.numel()}
    step = float(config.encoding()[0])
    start, end = middles[np.searchsorted(shares.cumsum(), [(1 - _BULK) / 2, (1 + _BULK) / 2])].clip(*clip)
    return spread | {
        "scales": 1,
        "clipped": float(shares[(right < clip[0] - step / 2) | (left > clip[1] + step / 2)].sum()),
        "levels": policy.qmax - policy.qmin + 1,
        "bulk_levels": round(end / step) - round(start / step) + 1,
    }


def _short(number: float) -> float:
    return float(f"{number:.5g}")
