"""Made-up inputs, for checking a clean-up when there are no real samples."""

import numpy as np

from quantmill.graph.interface import Interface, TensorSpec

_FREE_SIZE = 64  # Survives the halvings of most convolutional networks.


def made_up_batch(interface: Interface) -> dict[str, np.ndarray]:
    generator = np.random.default_rng(0)
    return {spec.name: _made_up(spec, generator) for spec in interface.inputs}


def _made_up(spec: TensorSpec, generator: np.random.Generator) -> np.ndarray:
    sizes = enumerate(spec.shape or ())
    shape = [size if isinstance(size, int) else _FREE_SIZE if axis else 1 for axis, size in sizes]
    is_float = np.dtype(spec.dtype).kind == "f"
    return np.asarray(generator.random(shape) if is_float else np.ones(shape)).astype(spec.dtype)
