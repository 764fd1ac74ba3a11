"""Warnings about settings that have no effect on the data at hand."""

from collections.abc import Iterator

from quantmill.data.samples import Samples
from quantmill.settings.data import SCORES, DataSettings, EvalSettings

_IMAGES = "image files"
_APPLIES_TO = {
    "loader": "paths, not to data in memory",
    "resize": _IMAGES,
    "crop": _IMAGES,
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
    "sample_rate": "audio files, and to an input for the rate that the data does not hold",
    "seconds": "audio files, where the model leaves the length open",
    "standardize": "audio files",
}


def unused_settings(data: DataSettings, evaluation: EvalSettings, fit: Samples, verify: Samples) -> Iterator[str]:
    defaults, used = DataSettings(), fit.source.settings_used | verify.source.settings_used
    unused: dict[str, list[str]] = {}
    for name, scope in _APPLIES_TO.items():
        if name not in used and getattr(data, name) != getattr(defaults, name):
            unused.setdefault(scope, []).append(f"data.{name}")
    for name in ("resize", "crop"):
        if getattr(evaluation, name) is not None and (
            verify.source is fit.source or name not in verify.source.settings_used
        ):
            unused.setdefault("image files in eval.path", []).append(f"eval.{name}")
    if data.batch_size not in (defaults.batch_size, fit.batch_size, verify.batch_size):
        unused["models whose inputs all have an open batch axis in front"] = ["data.batch_size"]
    if not evaluation.higher_is_better and evaluation.score in SCORES:
        unused["a score of your own in eval.score"] = ["eval.higher_is_better"]
    for scope, keys in unused.items():
        yield no_effect(keys, scope)


def no_effect(keys: list[str], scope: str) -> str:
    has, applies, it = ("has", "it applies", "it") if len(keys) == 1 else ("have", "they apply", "them")
    return f"{', '.join(keys)} {has} no effect here: {applies} only to {scope}. Leave {it} unset."
