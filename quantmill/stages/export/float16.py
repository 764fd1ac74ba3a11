"""Chooses the ops that compute in float16. What would overflow, or lose too much on the samples, stays in float32."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from quantmill import ops
from quantmill.data import Batch, Samples, first
from quantmill.executor import TorchExecutor
from quantmill.executor.gradient_executor import GradientExecutor
from quantmill.executor.runner import Compute
from quantmill.findings import Findings, some_of
from quantmill.graph import PreparedModel
from quantmill.graph.analysis.compared_tensors import fitted_names
from quantmill.graph.editor import constant_of, operand
from quantmill.graph.nodes import all_values, name_of
from quantmill.graph.passes.compound_ops import LAYER_NORM_OPSET, fuse_layer_norms
from quantmill.graph.passes.dead_code import remove_dead_code
from quantmill.graph.passes.mask_floor import floor_masks
from quantmill.graph.passes.shape_inference import annotate
from quantmill.graph.passes.shared_constants import is_matrix
from quantmill.quantization import Plan, Platform
from quantmill.settings import ExportSettings
from quantmill.stages.dispatch.selection import FROM_CONSTANTS
from quantmill.stages.hooks import run_with_hook
from quantmill.stages.rng import repeatable
from quantmill.stages.sensitivity import probe, small_batches, tap

_LARGEST = float(np.finfo(np.float16).max)
_HEADROOM = 2.0  # For samples that calibration did not see.
_MASK_DEPTH = 1e4  # A few of these still sum to a finite float16.
_MAX_ERROR = 10 ** (-45 / 10)  # Of the outputs, relative and squared: what all the rounding together may add.
_MAX_CONSTANT_ERROR = 2e-3  # Relative. A normal float16 is within a quarter of that.
_MAX_TAPPED_CONSTANT = 1 << 16  # The gradient of a weight would cost more than all the others.
_SAMPLES = 8
_OVERFLOW, _LOSS = "would overflow float16", "would lose too much in float16"


def choose_float16(
    plan: Plan, model: ir.Model, settings: ExportSettings, samples: Samples | None
) -> tuple[set[str], Findings]:
    """Return the names of the nodes. `model` is a clone of the plan's, and is made ready for float16."""
    is_everywhere = settings.float_type == "float16" and plan.operations
    allowed = {Platform.FLOAT16, *((Platform.FLOAT, Platform.QUANTIZED) if is_everywhere else ())}
    if not (names := {name for name, platform in plan.platforms.items() if platform in allowed}):
        return set(), Findings()
    names.update(name_of(node) for node in model.graph.all_nodes() if _moves_a_weight(plan, node))
    floor_masks(model, _MASK_DEPTH, keeps_infinity=True)
    if (settings.opset or LAYER_NORM_OPSET) >= LAYER_NORM_OPSET:
        fuse_layer_norms(model)  # Its kernel keeps the squares in float32.
    remove_dead_code(model)
    annotate(model)
    wide = dict(_unfit_constants(model))
    if samples is not None:
        wide |= dict.fromkeys(_overflowing(PreparedModel(model), samples), _OVERFLOW)
        wide |= dict.fromkeys(_too_sensitive(PreparedModel(model), samples, set(wide)), _LOSS)
    kept = defaultdict(list)
    for node in model.graph.all_nodes():
        causes = [wide[value] for value in _computed_with(node) if value in wide]
        if node.name in names and causes:
            kept[_OVERFLOW if _OVERFLOW in causes else _LOSS].append(name_of(node))
    in_float32 = {name for listed in kept.values() for name in listed}
    notes = [f"In float32, as their values {cause}: {some_of(listed)}." for cause, listed in kept.items()]
    return names - in_float32, Findings({"float32_ops": len(in_float32)}, notes=notes)


def _moves_a_weight(plan: Plan, node: ir.Node) -> bool:
    """In float32, the Transpose of a tied embedding would keep the whole table so."""
    return plan.reasons.get(name_of(node)) == FROM_CONSTANTS and ops.is_passive(node) and is_matrix(operand(node, 0))


def _computed_with(node: ir.Node) -> list[ir.Value]:
    operands = zip(node.inputs, ops.roles_of(node), strict=True)
    read = [value for value, role in operands if value is not None and role not in (ops.Role.SHAPE, ops.Role.MEASURED)]
    return [*read, *node.outputs]


def _unfit_constants(model: ir.Model) -> Iterator[tuple[ir.Value, str]]:
    """Such as an epsilon of 1e-12, which matters only for a sample that may not be among those at hand."""
    for value in model.graph.initializers.values():
        if value.dtype != ir.DataType.FLOAT or all(node.op_type == "Clip" for node in value.consumers()):
            continue
        content = np.nan_to_num(np.asarray(constant_of(value)), posinf=0, neginf=0)
        if np.abs(content).max(initial=0) > _LARGEST:
            yield value, _OVERFLOW
        elif np.linalg.norm(content.astype(np.float16) - content) > _MAX_CONSTANT_ERROR * np.linalg.norm(content):
            yield value, _LOSS


def _overflowing(model: PreparedModel, samples: Samples) -> list[ir.Value]:
    values = {name_of(value): value for value in all_values(model.ir) if not value.is_initializer()}
    floats, found = {name for name, value in values.items() if value.dtype == ir.DataType.FLOAT}, set[str]()

    def watch(name: str, tensor: torch.Tensor, batch: Batch) -> None:
        if not torch.is_tensor(tensor) or max(map(abs, tensor.aminmax())) <= _LARGEST / _HEADROOM:
            return
        if tensor.nan_to_num(0, 0, 0).abs().max() > _LARGEST / _HEADROOM:  # Infinity itself fits.
            found.add(name)

    run_with_hook(TorchExecutor(model), floats, samples, "Measuring ranges", watch)
    return [values[name] for name in sorted(found)]


def _too_sensitive(model: PreparedModel, samples: Samples, wide: set[ir.Value]) -> list[ir.Value]:
    """Return the fewest tensors without whose rounding the rest is within the budget, estimated to first order."""
    errors, batches = defaultdict[ir.Value, float](float), 0

    def count(value: ir.Value, tensor: torch.Tensor, gradient: torch.Tensor) -> None:
        errors[value] += float((tensor.half().float() - tensor).mul_(gradient).nan_to_num_(0, 0, 0).square_().sum())

    def tapped(value: ir.Value | None, tensor: Any) -> Any:
        if value is None or value in wide or not torch.is_tensor(tensor) or tensor.dtype != torch.float32:
            return tensor
        if value.is_initializer() and tensor.numel() > _MAX_TAPPED_CONSTANT:
            return tensor
        (view := tap(tensor)).register_hook(partial(count, value, tensor.detach()))
        return view

    def interceptor(node: ir.Node, inputs: list[Any], compute: Compute) -> Sequence[Any]:
        ports = zip(node.inputs, inputs, ops.roles_of(node), strict=True)
        return compute([item if role is ops.Role.SHAPE else tapped(value, item) for value, item, role in ports])

    executor, outputs = GradientExecutor(model), fitted_names(model.ir)
    with repeatable(executor.device), torch.enable_grad():
        for batch in small_batches(first(samples, _SAMPLES), model):
            total = probe(executor.run_through(interceptor, batch.inputs, outputs), batch)
            if isinstance(total, torch.Tensor) and total.requires_grad:
                total.backward()
            batches += 1
    chosen, rest = [], sum(errors.values())
    for value, error in sorted(errors.items(), key=lambda item: -item[1]):
        if rest <= _MAX_ERROR * batches:
            break
        chosen.append(value)
        rest -= error
    return chosen
