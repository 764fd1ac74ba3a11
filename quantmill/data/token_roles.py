"""What a text model's inputs and outputs are for, going by their names and shapes."""

from quantmill.data.input_shapes import fixed, is_float, is_integer
from quantmill.graph.interface import Interface, TensorSpec

_MIN_VOCABULARY = 10_000  # No model's hidden width is this large, unless it is called one.
_MIN_EMBEDDING = 32


def token_roles(interface: Interface) -> dict[str, TensorSpec]:
    """Return the inputs that a tokenizer can fill, under "ids", "mask", "types" and "positions"."""
    roles: dict[str, TensorSpec] = {}
    for spec in interface.inputs:
        name = spec.name.lower()
        if spec.shape is not None and len(spec.shape) not in (1, 2):
            continue
        if "mask" in name:
            roles.setdefault("mask", spec)
        elif is_integer(spec) and ("type" in name or "segment" in name):
            roles.setdefault("types", spec)
        elif is_integer(spec) and "position" in name:
            roles.setdefault("positions", spec)
        elif is_integer(spec) and "length" not in name:
            roles.setdefault("ids", spec)
    return roles


def rank(spec: TensorSpec) -> int | None:
    return None if spec.shape is None else len(spec.shape)


def width(spec: TensorSpec) -> int | None:
    return fixed(spec.shape[-1]) if spec.shape else None


def token_logits(interface: Interface, vocabulary: int) -> TensorSpec | None:
    """Return the output that has a logit for each of `vocabulary` or more tokens at each position."""
    for spec in interface.outputs:
        name, size = spec.name.lower(), width(spec) or 0
        named = "logit" in name or (size >= _MIN_VOCABULARY and "hidden" not in name)
        if is_float(spec) and rank(spec) == 3 and size >= vocabulary and named:
            return spec
    return None


def embedding(interface: Interface) -> TensorSpec | None:
    """Return the output that embeds a sentence or its tokens, or None for a classifier."""
    if any("logit" in spec.name.lower() for spec in interface.outputs):
        return None
    floats = [spec for spec in interface.outputs if is_float(spec)]
    named = [spec for spec in floats if rank(spec) == 2 and "embed" in spec.name.lower()]
    wide = [spec for spec in floats if rank(spec) == 2 and (width(spec) or _MIN_EMBEDDING) >= _MIN_EMBEDDING]
    return next(iter(named + [spec for spec in floats if rank(spec) == 3] + wide), None)
