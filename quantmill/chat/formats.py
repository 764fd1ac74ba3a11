"""Decides each matrix's bit width and block size from the precision, the target and the overrides."""

from collections import defaultdict
from collections.abc import Sequence

from quantmill.chat.layers import Layer
from quantmill.chat.packed import BlockFormat
from quantmill.settings import Settings
from quantmill.stages.dispatch.overrides import overridden

FLOAT_BITS = 32
KERNEL_BITS = 2, 4, 8
_MIN_EMBEDDING_BITS = 4


def choose_formats(layers: Sequence[Layer], settings: Settings) -> dict[str, BlockFormat]:
    """Return them by the matrix's key. A matrix that stays in float is left out."""
    target, asked = settings.target, defaultdict(list)
    stated = overridden([layer.node for layer in layers], settings.overrides)
    head = next((layer for layer in reversed(layers) if not layer.is_embedding), None)
    for layer in layers:
        if (precision := stated.get(layer.node)) is not None:
            bits = FLOAT_BITS if precision == "float" else target.precision(precision).weight_bits
        else:
            least = target.table_bits if layer.is_embedding else target.edge_bits if layer is head else None
            bits = max(target.precision(settings.precision).weight_bits, least or 0)
        asked[layer.matrix].append(max(bits, _MIN_EMBEDDING_BITS * layer.is_embedding))
    found = {matrix.key: format_of(matrix.shape, max(bits), settings) for matrix, bits in asked.items()}
    return {key: form for key, form in found.items() if form is not None}


def format_of(shape: tuple[int, int], bits: int, settings: Settings) -> BlockFormat | None:
    width = next((width for width in KERNEL_BITS if width >= bits), None)
    return None if width is None else BlockFormat.fitting(shape[0], width, settings.target.weights.block_size or 0)
