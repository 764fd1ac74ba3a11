"""Mixed precision by KL: raises first the layers that give back the most KL for each added byte."""

import glob
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from quantmill.chat.formats import FLOAT_BITS, KERNEL_BITS, format_of
from quantmill.chat.layers import Layer
from quantmill.chat.packed import BlockFormat
from quantmill.settings import Override, Settings
from quantmill.stages.dispatch.overrides import overridden


class _Raise(NamedTuple):
    layer: Layer
    bits: int
    from_bits: int
    gain: float  # In KL.
    cost: int  # In bytes.


def free_layers(layers: Sequence[Layer], formats: Mapping[str, BlockFormat], settings: Settings) -> list[Layer]:
    """Return those that are at the run's precision, have a weight of their own, and have no override."""
    uses, bits = Counter(it.matrix.key for it in layers), settings.target.precision(settings.precision).weight_bits
    stated = overridden([layer.node for layer in layers], settings.overrides)
    own = (it for it in layers if uses[it.matrix.key] == 1 and not it.is_embedding and it.node not in stated)
    return [layer for layer in own if layer.matrix.key in formats and formats[layer.matrix.key].bits == bits]


def allocate(
    layers: Sequence[Layer], kl: Mapping[str, float], settings: Settings, room: float = math.inf, share: float = 0.0
) -> list[Override]:
    """Raise layers until the estimated KL is down to `share` of what it was, or no other fits into `room` bytes."""
    base = settings.target.precision(settings.precision).weight_bits
    steps = [step for layer in layers for step in _raises(layer, base, kl.get(layer.matrix.key, 0.0), settings)]
    bits, excess = dict.fromkeys(layers, base), (1 - share) * sum(kl.values())
    for step in sorted(steps, key=lambda step: -step.gain / step.cost):
        if excess > 0 and step.cost <= room and bits[step.layer] == step.from_bits:
            bits[step.layer], room, excess = step.bits, room - step.cost, excess - step.gain
    raised = {layer.name: "float" if to == FLOAT_BITS else f"w{to}" for layer, to in bits.items() if to != base}
    return [Override(glob.escape(name), precision=precision, late=True) for name, precision in raised.items()]


def _raises(layer: Layer, base: int, kl: float, settings: Settings) -> list[_Raise]:
    """The KL goes with the square of the step. Only a run at 8 bits falls back to float."""
    widths, shape = [bits for bits in KERNEL_BITS if bits > base] or [FLOAT_BITS], layer.matrix.shape

    def kl_at(bits: int) -> float:
        return kl * ((2**base - 1) / (2**bits - 1)) ** 2

    def bytes_at(bits: int) -> int:
        form = format_of(shape, bits, settings)
        return 4 * math.prod(shape) if form is None else form.bytes_of(shape)

    pairs = zip([base, *widths], widths, strict=False)
    return [_Raise(layer, to, at, kl_at(at) - kl_at(to), bytes_at(to) - bytes_at(at)) for at, to in pairs]
