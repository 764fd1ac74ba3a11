"""The layout in which MatMulNBits takes symmetric blocks."""

import numpy as np


def packed(quantized: np.ndarray, bits: int, block_size: int) -> np.ndarray:
    """From signed values, outputs first, to outputs x blocks x bytes. The first of two takes the lower half."""
    unsigned = (quantized + 2 ** (bits - 1)).astype(np.uint8).reshape(len(quantized), -1, block_size)
    return np.ascontiguousarray(unsigned if bits == 8 else unsigned[..., ::2] | unsigned[..., 1::2] << 4)


def unpacked(blocks: np.ndarray, bits: int) -> np.ndarray:
    unsigned = blocks if bits == 8 else np.stack([blocks & 15, blocks >> 4], -1)
    return unsigned.reshape(len(blocks), -1).astype(np.float32) - 2 ** (bits - 1)
