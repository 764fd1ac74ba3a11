"""Warnings about the usual mistakes in data, given before the work starts."""

from collections.abc import Collection, Iterator

import numpy as np

from quantmill.data.input_shapes import is_float
from quantmill.data.samples import Samples
from quantmill.data.source import counted, hash_arrays
from quantmill.data.split import SMALLEST_SPLIT, Split

_FEW_SAMPLES = 32
_MOST_PROBED = 32
_MOST_COMPARED = 4096


def usual_mistakes(split: Split, filled: Collection[str]) -> Iterator[str]:
    undivided = np.array_equal(split.fit.indices, split.select.indices)
    if undivided:
        uses = "calibrate and select" if split.has_eval else "calibrate, select and verify"
        yield (
            f"With only {counted(len(split.fit), 'sample')}, the parts overlap: the same samples are used to {uses}, "
            f"which flatters the result. Give {SMALLEST_SPLIT} or more to separate them; 100 or more is usual."
        )
    elif len(split.calibration) < _FEW_SAMPLES:
        remedy = "Raise data.samples" if len(split.calibration) < len(split.fit) else "Give more data"
        yield f"Too few samples: calibration has only {len(split.calibration)}. {remedy}; 100 or more is usual."
    yield from _odd_values(split.fit, filled)
    if split.has_eval or not undivided:
        yield from _overlap(split)


def _odd_values(samples: Samples, filled: Collection[str]) -> Iterator[str]:
    """Look at the first few samples, one at a time."""
    specs = [spec for spec in samples.interface.inputs if spec.name not in filled]
    seen: dict[str, set[bytes]] = {spec.name: set() for spec in specs}
    ranges: dict[str, list[float]] = {spec.name: [] for spec in specs if is_float(spec)}
    probed = samples.indices[:_MOST_PROBED]
    for index in probed:
        inputs = samples.source.read(int(index)).inputs
        for name, hashes in seen.items():
            hashes.add(hash_arrays([inputs[name]]))
            if name in ranges and inputs[name].ndim == 3 and inputs[name].size:
                ranges[name] += [float(inputs[name].min()), float(inputs[name].max())]
    constant = [spec for spec in specs if len(seen[spec.name]) == 1]
    for spec in constant if len(probed) > 1 else []:
        # Beside inputs that vary, a constant mask, segment number or rate is normal.
        if len(constant) == len(specs) or (is_float(spec) and len(spec.shape or ()) > 1 and "mask" not in spec.name):
            yield (
                f"Input '{spec.name}' is constant: it is the same in all {len(probed)} samples looked at. "
                "Calibrate on real, varied data."
            )
    for name, ends in ranges.items() if samples.source.raw_values else ():
        if ends and min(ends) >= 0 and 64 < max(ends) <= 255:
            yield (
                f"Input '{name}' runs from {min(ends):g} to {max(ends):g}, like pixels that are not normalized. "
                "Unless the model scales them itself, preprocess the samples as in its training."
            )


def _overlap(split: Split) -> Iterator[str]:
    fitted, verified = split.fit.source, split.verify.source
    calibrating = len(split.calibration)
    prints = [fitted.fingerprint(int(index)) for index in split.fit.indices[: max(calibrating, _MOST_COMPARED)]]
    calibration, training = set(prints[:calibrating]), set(prints[calibrating:])
    in_calibration = in_training = 0
    for index in split.verify.indices:
        fingerprint = verified.fingerprint(int(index))
        in_calibration += fingerprint in calibration
        in_training += fingerprint not in calibration and fingerprint in training
    shares = [(in_calibration, "calibration"), (in_training if split.has_eval else 0, "training")]
    if found := " and ".join(f"{number} are also {use} samples" for number, use in shares if number):
        yield (
            f"Of the {counted(len(split.verify), 'evaluation sample')}, {found}, which flatters the result. "
            "Keep the two sets apart, and remove duplicates."
        )
