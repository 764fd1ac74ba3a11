"""Quantizes a decoder's layers in order. Each is fitted to the float model's result on the quantized model's input.

So a layer also corrects the errors of those before it (Li et al. 2025), and those in the residual that it is added to.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from quantmill.chat import solver
from quantmill.chat.divergence import Divergence
from quantmill.chat.feeds import LOGITS
from quantmill.chat.input_scaling import is_free_to_divide
from quantmill.chat.layers import Layer, Matrix
from quantmill.chat.packed import BlockFormat, Packed, PackedWeights
from quantmill.chat.segments import Segments, Tensors
from quantmill.errors import InputError
from quantmill.graph.nodes import name_of
from quantmill.memory import trim_heap
from quantmill.ops.onednn import product
from quantmill.progress import track
from quantmill.stages.blocks.cache import activation_cache
from quantmill.stages.blocks.streams import STUDENT, TEACHER
from quantmill.stages.rng import repeatable

_CACHE_BYTES = 1 << 29
_MIN_DAMPING, _DAMPING_FOR_FEW_ROWS = 0.01, 0.1
_RIDGE_FOR_FEW_ROWS = 1.0
_MAX_NORM = 2.0  # Times the median.


class _Moments:
    """Sums over tokens, for the layers that read one tensor."""

    def __init__(self, layers: Sequence[Layer], carried: Sequence[str], device: torch.device) -> None:
        residual, (inputs, outputs) = layers[0].residual, layers[0].matrix.shape
        is_joined = len(layers) == 1 and residual is not None and residual.name in carried
        self._input, self._residual = name_of(layers[0].input), name_of(residual) if residual and is_joined else None
        self._weight = layers[0].matrix.read(device) if is_joined else None
        self.rows, self.hessian = 0, torch.zeros(inputs, inputs, device=device)
        # The input's products with its own error or, before a residual, with the error of the sum.
        self._drift = torch.zeros(inputs, outputs if is_joined else inputs, device=device)

    def add(self, exact: Tensors, actual: Tensors) -> None:
        ideal, given = (side[self._input].flatten(0, -2) for side in (exact, actual))
        lost, shares = ideal - given, _shares(ideal)
        if self._weight is not None and self._residual is not None:
            lost, stream = product(lost, self._weight), exact[self._residual]
            if stream.numel() == lost.numel():
                lost += (stream - actual[self._residual]).reshape(lost.shape)
                shares = torch.minimum(shares, _shares(stream.reshape(lost.shape)))
        columns = (given * shares).T.contiguous()
        self.rows += len(given)
        self.hessian += product(columns, columns.T)
        self._drift += product(columns, lost.mul_(shares))

    def correction(self) -> Tensor:
        """Solve the ridge regression. Before a residual it is to be added to the weights, and else to multiply them."""
        strength = _MIN_DAMPING + _RIDGE_FOR_FEW_ROWS * len(self.hessian) / self.rows
        return torch.cholesky_solve(self._drift, torch.linalg.cholesky(solver.damped(self.hessian, strength)))

    def corrected(self, weight: Tensor, correction: Tensor, first_output: int) -> Tensor:
        if self._weight is None:
            return weight + product(correction, weight)
        return weight + correction[:, first_output : first_output + weight.shape[1]]


def _shares(rows: Tensor) -> Tensor:
    """The few tokens that serve as attention sinks have massive activations, and would outweigh all others."""
    norms = rows.norm(dim=1, keepdim=True)
    return (_MAX_NORM * norms.median() / norms).nan_to_num(1).clamp_max(1)


@torch.no_grad()
def quantize_layers(
    segments: Segments,
    layers: Sequence[Layer],
    formats: Mapping[str, BlockFormat],
    batches: Sequence[np.ndarray],
    held_out: Sequence[np.ndarray],
    weights: PackedWeights,
) -> float:
    """Add each matrix that `formats` has a key for to `weights`, and return the simulated KL on `held_out`.

    Those that are there already are taken as they are. Without `batches`, all are rounded to nearest.
    """
    *steps, last = segments
    uses, ready = Counter(layer.matrix.key for layer in layers), dict[ir.Value, Matrix]()
    fitted = {layer.matrix for step in steps for layer in step.next_layers if batches}
    for matrix in dict.fromkeys(it.matrix for it in layers if it.matrix not in fitted and it.matrix.key in formats):
        if matrix.key not in weights:
            weights[matrix.key] = solver.nearest(matrix.read(), formats[matrix.key])
        ready[matrix.value] = matrix

    def quantized(value: ir.Value) -> Tensor | None:
        if (matrix := ready.get(value)) is None:
            return None
        weight = weights[matrix.key].dequantized(segments.device)
        return weight.T if matrix.is_transposed else weight

    with activation_cache(_CACHE_BYTES) as cache, repeatable(segments.device):
        for segment in track(steps, "Quantizing layers", len(steps)):
            for stream, replacement in ((TEACHER, None), (STUDENT, quantized)):
                with segments.holding_weights(replacement):
                    for index, ids in enumerate([*batches, *held_out]):
                        carried = {} if segment is steps[0] else cache[stream, index]
                        cache[stream, index] = segments.run(segment, ids, carried)
            group = [layer for layer in segment.next_layers if layer.matrix.key in formats]
            if any(layer.matrix.key not in weights for layer in group):
                moments = _Moments(segment.next_layers, segment.carried, segments.device)
                for index in range(len(batches)):
                    moments.add(*(segments.placed(cache[stream, index]) for stream in (TEACHER, STUDENT)))
                _fit(group, moments, formats, all(uses[layer.matrix.key] == 1 for layer in group), weights)
                del moments
            trim_heap()
            ready |= {layer.matrix.value: layer.matrix for layer in group}
        divergence = Divergence()
        for index, ids in enumerate(held_out, len(batches)):
            logits = []
            for stream, replacement in ((TEACHER, None), (STUDENT, quantized)):
                with segments.holding_weights(replacement):
                    logits.append(segments.run(last, ids, cache[stream, index])[LOGITS].flatten(0, 1))
            divergence.add(*logits)
    if not math.isfinite(divergence.kl):
        raise InputError("The model's logits are not finite. Check the float model's weights.")
    return divergence.kl


def _fit(
    group: Sequence[Layer], moments: _Moments, formats: Mapping[str, BlockFormat], is_own: bool, weights: PackedWeights
) -> None:
    """A matrix that is read elsewhere too, as a tied embedding is, must stay close to its float values."""
    if not moments.hessian.isfinite().all():
        raise InputError(f"The input of {group[0].name} is not finite in the float model. Check the model's weights.")
    device, inputs = moments.hessian.device, len(moments.hessian)
    correction, factors = moments.correction() if is_own else None, None
    hessian = solver.damped(moments.hessian, _MIN_DAMPING + _DAMPING_FOR_FEW_ROWS * inputs / moments.rows)
    if is_own and is_free_to_divide(group[0].input, inputs, [layer.node for layer in group]):
        factors = solver.input_scales(hessian, [layer.matrix.read(device) for layer in group])
        hessian.div_(factors).div_(factors[:, None])
    feedbacks = {
        size: solver.Feedback.of(hessian, size) for size in {formats[it.matrix.key].block_size for it in group}
    }
    del hessian
    for layer in (layer for layer in group if layer.matrix.key not in weights):
        form, parts, done = formats[layer.matrix.key], [], 0
        for part in solver.by_outputs(layer.matrix.read()):
            wanted = part.to(device) if correction is None else moments.corrected(part.to(device), correction, done)
            wanted, done = wanted if factors is None else wanted * factors[:, None], done + part.shape[1]
            parts.append(solver.compensated(wanted, feedbacks[form.block_size], form))
        weights[layer.matrix.key] = replace(
            Packed.joined(parts), input_scales=None if factors is None else factors.cpu()
        )
