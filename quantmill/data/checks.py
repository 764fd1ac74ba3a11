"""Warnings about common mistakes in the data and its settings, given before the work starts."""

from collections.abc import Iterator

import numpy as np

from quantmill.data.input_shapes import is_float
from quantmill.data.samples import Samples
from quantmill.data.source import counted, hash_arrays
from quantmill.data.split import MIN_SPLIT, Split
from quantmill.settings.data import DataSettings, EvalSettings

_FEW_SAMPLES = 32
_MAX_PROBED = 32
_MAX_COMPARED = 4096
_IMAGES = "image files"
_APPLIES_TO = {
    "loader": "paths, not to data in memory",
    "labels": "photos and recordings, and text for an encoder and a decoder",
    "resize": _IMAGES,
    "crop": _IMAGES,
    "max_side": "image files whose shorter side is given in resize",
    "interpolation": "image files that are resized",
    "pixel_max": "image files for a float input",
    "mean": _IMAGES,
    "std": _IMAGES,
    "channel_order": "image files for a colour input",
    "layout": "image files for an input with a channel axis",
    "columns": "tables of text, and tables of numbers for a model with one input",
    "label_column": "tables and labels.csv, unless text is cut into windows or the model predicts the next token",
    "tokenizer": "text files, tables and lists of strings",
    "max_length": "text, up to the length that the model takes",
    "text_unit": "text",
    "prefix": "text that is not cut into windows",
    "sample_rate": "audio files, and to an input for the rate that the data does not hold",
    "seconds": "audio files, where the model leaves the length open and the recordings have no transcripts",
    "standardize": "audio files",
    "mel_bands": "audio files, where the model takes log-mel features and leaves their number open",
}


def sample_warnings(split: Split) -> Iterator[str]:
    if np.array_equal(split.fit.indices, split.select.indices):
        uses = "calibrate and select" if split.has_eval else "calibrate, select and verify"
        yield (
            f"With only {counted(len(split.fit), 'sample')}, the parts overlap: the same samples are used to {uses}, "
            f"so the metrics are optimistic. Give {MIN_SPLIT} or more to separate them; 100 or more is usual."
        )
    elif len(split.calibration) < _FEW_SAMPLES:
        remedy = "Raise data.samples" if len(split.calibration) < len(split.fit) else "Give more data"
        yield f"Too few samples: calibration has only {len(split.calibration)}. {remedy}; 100 or more is usual."
    yield from _odd_values(split.fit)


def _odd_values(samples: Samples) -> Iterator[str]:
    """Look at the first few samples, one at a time."""
    specs = [spec for spec in samples.interface.inputs if spec.name not in samples.source.defaults]
    seen: dict[str, set[bytes]] = {spec.name: set() for spec in specs}
    ranges: dict[str, list[float]] = {spec.name: [] for spec in specs if is_float(spec)}
    probed = samples.indices[:_MAX_PROBED]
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


def leakage(split: Split, trains: bool) -> tuple[float, str]:
    """Return the share of `verify` that the run also fits on, and a clause that states it."""
    source, verify = split.fit.source, split.verify
    used = np.concatenate([split.select.indices, (split.fit if trains else split.calibration).indices]).tolist()
    hashes = set(map(source.fingerprint, used[:_MAX_COMPARED]))
    indices = set(used) if verify.source.digest == source.digest else set()
    count = sum(index in indices or verify.source.fingerprint(index) in hashes for index in verify.indices.tolist())
    uses = "calibration, validation or training" if trains else "calibration or validation"
    return count / len(verify), f"the evaluation samples include {uses} samples ({count:,} of {len(verify):,})"


def unused_settings(data: DataSettings, evaluation: EvalSettings, fit: Samples, verify: Samples) -> Iterator[str]:
    defaults, data = DataSettings().with_defaults(), data.with_defaults()
    used = fit.source.settings_used | verify.source.settings_used
    unused: dict[str, list[str]] = {}
    for name, scope in _APPLIES_TO.items():
        if name not in used and getattr(data, name) != getattr(defaults, name):
            unused.setdefault(scope, []).append(f"data.{name}")
    for name in ("resize", "crop"):
        if getattr(evaluation, name) is not None and (
            verify.source is fit.source or name not in verify.source.settings_used
        ):
            unused.setdefault("image files in eval.path", []).append(f"eval.{name}")
    if evaluation.labels is not None and (verify.source is fit.source or "labels" not in verify.source.settings_used):
        unused["photos, recordings and text in eval.path"] = ["eval.labels"]
    if data.batch_size not in (defaults.batch_size, fit.batch_size, verify.batch_size):
        unused["models whose inputs all have an open batch axis in front"] = ["data.batch_size"]
    if not evaluation.higher_is_better and not evaluation.has_own_score:
        unused["a score of your own in eval.score"] = ["eval.higher_is_better"]
    for scope, keys in unused.items():
        yield no_effect(keys, scope)


def no_effect(keys: list[str], scope: str) -> str:
    has, applies, it = ("has", "it applies", "it") if len(keys) == 1 else ("have", "they apply", "them")
    return f"{', '.join(keys)} {has} no effect here: {applies} only to {scope}. Leave {it} unset."
