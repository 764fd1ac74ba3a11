"""Whether arrays fit a model's inputs, by name, shape and values, and where their batch axis goes."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from quantmill.data.source import LABELS
from quantmill.errors import InputError, suggest
from quantmill.graph.interface import Dimension, Interface, TensorSpec

Shape = tuple[int, ...]

_BATCH_NAMES = ("batch", "batch_size", "n", "b")


def fixed(size: Dimension) -> int | None:
    """Return the size if the model prescribes it. Some exporters write 0 or -1 for a dynamic one."""
    return size if isinstance(size, int) and size > 0 else None


def matches(declared: Sequence[Dimension], shape: Shape) -> bool:
    return len(declared) == len(shape) and all(fixed(d) in (None, s) for d, s in zip(declared, shape, strict=True))


def is_float(spec: TensorSpec) -> bool:
    return "float" in spec.dtype


def is_integer(spec: TensorSpec) -> bool:
    return "int" in spec.dtype


def fixed_batch(inputs: Sequence[TensorSpec]) -> int | None:
    """Return the batch size that is built into inputs which all have their batch axis in front."""
    sizes = {size for spec in inputs if spec.shape and (size := fixed(spec.shape[0]))}
    if len(sizes) > 1:
        raise InputError(
            f"The inputs {', '.join(map(str, inputs))} do not share a batch axis. "
            "Give each sample the whole input, under one more axis in front that counts the samples."
        )
    return sizes.pop() if sizes else None


def batch_axis(spec: TensorSpec, shape: Shape, interface: Interface, where: str) -> int | None:
    """Return the axis that a sample of this shape lacks, or None if it is the whole input."""
    if spec.shape is None:
        return 0
    if matches(spec.shape, shape):
        return None
    for axis in _possible_batch_axes(spec.shape, interface):
        if matches(spec.shape[:axis] + spec.shape[axis + 1 :], shape):
            return axis
    moved = len(shape) == 3 and any(matches(spec.shape[1:], shape[k:] + shape[:k]) for k in (1, 2))
    remedy = "The channels are on another axis: transpose the array." if moved else "Axis 0 must count the samples."
    raise InputError(
        f"In {where}, a sample of '{spec.name}' has shape {list(shape)}, but the model takes {spec}. {remedy}"
    )


def _possible_batch_axes(shape: tuple[Dimension, ...], interface: Interface) -> list[int]:
    named = [axis for axis, size in enumerate(shape) if str(size).lower() in ("batch", "batch_size")]
    if named or not shape:
        return named[:1]
    # A recurrent state, [layers, ?, width], beside an input whose batch is dynamic.
    batch_is_dynamic = any(spec.shape and not fixed(spec.shape[0]) for spec in interface.inputs)
    if batch_is_dynamic and len(shape) == 3 and fixed(shape[0]) and not fixed(shape[1]):
        return [1, 0]
    return [0]


def all_stackable(shapes: Mapping[str, Shape], interface: Interface, where: str) -> bool:
    """Check one sample's shapes, and return whether samples like it can share a batch."""
    specs = [spec for spec in interface.inputs if spec.name in shapes]
    axes = [batch_axis(spec, shapes[spec.name], interface, where) for spec in specs]
    fixed_batch([spec for spec, axis in zip(specs, axes, strict=True) if axis == 0])
    for spec, axis in zip(specs, axes, strict=True):
        if axis is not None and len(specs) == 1 and 0 in shapes[spec.name]:
            raise InputError(f"In {where}, a sample of '{spec.name}' is empty. Leave it out.")
    return all(axis == 0 for axis in axes)


def require_no_extra_axis(spec: TensorSpec, shape: Shape, where: str) -> None:
    """Refuse a stored sample that would be several, which more likely means a wrong array than ready-made batches."""
    declared = spec.shape or ()
    if declared and len(shape) == len(declared) and shape[0] > 1 and str(declared[0]).lower() in _BATCH_NAMES:
        raise InputError(
            f"In {where}, a sample of '{spec.name}' has shape {list(shape)}, one axis more than a sample of {spec}. "
            "Axis 0 of the array must count the samples, and no other axis may."
        )


def require_names(found: Collection[str], interface: Interface, where: str) -> list[str]:
    """Refuse data that lacks an input, and return a warning about any array that nothing reads."""
    wanted = [spec.name for spec in interface.inputs]
    spare = [name for name in found if name not in wanted and name != LABELS]
    for spec in interface.inputs:
        if spec.name not in found:
            remedy = f"Rename the right one to '{spec.name}'." if spare else "Add it, or give its value in data.fill."
            held = ", ".join(f"'{name}'" for name in found) or "nothing"
            raise InputError(f"{where} has no array for the model's input {spec}. It holds {held}. {remedy}")
    hint = f" {suggest(spare[0], [*wanted, LABELS])}" if spare else ""
    return [f"The model has no input for {', '.join(spare)} in {where}, so it is ignored.{hint}"] if spare else []


def require_convertible(values: np.ndarray, spec: TensorSpec | None, where: str) -> None:
    """Refuse values that are not finite, or that the input's type would change by more than rounding."""
    what = f"'{spec.name if spec else LABELS}' in {where}"
    kind = values.dtype.kind
    if kind not in "biufU":
        raise InputError(f"{what} has type {values.dtype}. Give plain numbers, in arrays of one shape.")
    if spec is not None and ((kind == "U") != (spec.dtype == "object") or (kind == "f" and not is_float(spec))):
        raise InputError(f"{what} has type {values.dtype}, but the model takes {spec}. Save it as {spec.dtype}.")
    if kind in "bU" or not values.size:
        return
    low, high = values.min().item(), values.max().item()
    if not np.isfinite([float(low), float(high)]).all():
        raise InputError(f"{what} holds NaN or infinity. Remove those samples, or replace the values.")
    if spec is not None:
        minimum, maximum = _limits(spec)
        if low < minimum or high > maximum:
            value = low if low < minimum else high
            raise InputError(f"{what} holds {value}, which does not fit the model's {spec}. Check the preprocessing.")


def _limits(spec: TensorSpec) -> tuple[float, float]:
    if spec.dtype == "bool":
        return 0, 1
    if is_integer(spec):
        return np.iinfo(spec.dtype).min, np.iinfo(spec.dtype).max
    largest = float(np.finfo(spec.dtype if spec.dtype in ("float16", "float64") else "float32").max)
    return -largest, largest
