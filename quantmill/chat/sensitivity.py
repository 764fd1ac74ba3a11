"""Estimates what each layer's rounding adds to the KL, from one backward pass through the segments.

To second order, the KL of a change d in a layer's result is half the mean of (g . d)^2, where g is the gradient of
the log-likelihood of tokens that are drawn from the model itself. A window's tokens share a weight's error, so their
terms are summed before squaring. The outputs' errors are independent, so theirs are summed after.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from quantmill.chat import solver
from quantmill.chat.feeds import LOGITS
from quantmill.chat.layers import Layer
from quantmill.chat.packed import BlockFormat
from quantmill.chat.segments import Segment, Segments, Tensors
from quantmill.executor.runner import Compute
from quantmill.ops.onednn import product
from quantmill.progress import track
from quantmill.stages.blocks.cache import activation_cache
from quantmill.stages.rng import repeatable

_CACHE_BYTES = 1 << 29
_GRADIENTS = "gradients"


def kl_by_matrix(
    segments: Segments, formats: Mapping[str, BlockFormat], windows: Sequence[np.ndarray]
) -> dict[str, float]:
    """Return it for nearest rounding. That overstates what GPTQ leaves, so use it to compare layers."""
    steps, tokens, sums = list(segments), sum(ids.size for ids in windows), defaultdict[str, float](float)
    layers = {it.node: it for step in steps for it in step.next_layers if it.matrix.key in formats}
    with activation_cache(_CACHE_BYTES) as cache, repeatable(segments.device):
        for place, segment in enumerate(steps[:-1]):
            with torch.no_grad(), segments.holding_weights():
                for index, ids in enumerate(windows):
                    cache[place, index] = segments.run(segment, ids, cache[place - 1, index] if place else {})
        backwards = list(enumerate(pairwise(steps)))[::-1]
        for place, (_, segment) in track(backwards, "Ranking layers", len(backwards)):
            errors: dict[Layer, Tensor] = {}
            with torch.enable_grad(), segments.holding_weights():
                for index, ids in enumerate(windows):
                    later = None if segment is steps[-1] else segments.placed(cache[_GRADIENTS, index])
                    given = segments.placed(cache[place, index])
                    cache[_GRADIENTS, index], seen = _backward(segments, segment, ids, given, later, layers)
                    for layer, rows, gradient in seen:
                        if layer not in errors:
                            errors[layer] = _rounding_error(layer, formats[layer.matrix.key], segments.device)
                        changes = (product(rows, errors[layer]) * gradient).reshape(*ids.shape, -1).sum(1)
                        sums[layer.matrix.key] += float(changes.square().sum())
                    cache[place, index] = {}
    return {key: total / (2 * tokens) for key, total in sums.items()}


def _backward(
    segments: Segments,
    segment: Segment,
    ids: np.ndarray,
    given: Tensors,
    later: Tensors | None,
    layers: Mapping[ir.Node, Layer],
) -> tuple[Tensors, list[tuple[Layer, Tensor, Tensor]]]:
    """Return the gradients of what the segment is given, and each layer's input with the gradient of its result."""
    leaves = {name: it.detach().requires_grad_() for name, it in given.items() if _is_float(it)}
    seen: list[tuple[Layer, Tensor, Tensor]] = []
    results = segments.run(segment, ids, given | leaves, partial(_watch, layers, seen))
    if later is None:
        shares = results[LOGITS].detach().softmax(-1)
        drawn = torch.searchsorted(shares.cumsum(-1), torch.rand_like(shares[..., :1])).clamp_max(shares.shape[-1] - 1)
        later = {LOGITS: shares.scatter_add_(-1, drawn, -torch.ones_like(shares[..., :1]))}
    names = [name for name in later if results[name].requires_grad]
    torch.autograd.backward([results[name] for name in names], [later[name] for name in names])
    gradients = {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}
    return gradients, [(layer, rows, result.grad) for layer, rows, result in seen if result.grad is not None]


def _watch(
    layers: Mapping[ir.Node, Layer], seen: list[Any], node: ir.Node, inputs: list[Any], compute: Compute
) -> Sequence[Any]:
    outputs = compute(inputs)
    if node in layers:
        outputs[0].retain_grad()
        seen.append((layers[node], inputs[0].detach(), outputs[0]))
    return outputs


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _rounding_error(layer: Layer, form: BlockFormat, device: torch.device) -> Tensor:
    weight = layer.matrix.read(device)
    return solver.nearest(weight, form).dequantized(device) - weight
