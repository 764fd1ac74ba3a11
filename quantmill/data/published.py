"""What the configs beside a model say of its preprocessing and of its outputs."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from quantmill.data.input_shapes import fixed, is_float
from quantmill.data.io.tokenizer import fetch_file
from quantmill.data.token_roles import token_roles
from quantmill.errors import InputError, first_line
from quantmill.graph.interface import Interface
from quantmill.graph.io.hub import read_config
from quantmill.settings.data import DataSettings

Taken = dict[str, tuple[Any, Path]]  # By setting: its value, and the file that it comes from.

_FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}  # By Pillow's numbers.
_KEEPING_THE_ASPECT = ("detr", "yolos", "convnext", "poolformer", "levit")  # Where a lone size is the shorter side.
_UNCROPPED_FROM = 384  # ConvNeXt's processor stretches from this size up.
_MAX_SYMBOLS = 1 << 20
_GEOMETRY, _VALUES = ("resize", "crop", "max_side"), ("pixel_max", "mean", "std")


@dataclass(frozen=True)
class Published:
    folder: Path | None = None
    generates: bool = False  # Whether the samples feed an encoder whose decoder writes text.

    def config(self, name: str) -> dict[str, Any]:
        return {} if self.folder is None else read_config(self.folder / name)

    @property
    def _model_config(self) -> dict[str, Any]:
        """Any program may keep a config.json beside its model, so only one of transformers or timm counts."""
        with suppress(InputError):
            if (config := self.config("config.json")).keys() & {"architectures", "model_type", "pretrained_cfg"}:
                return config
        return {}

    def settings_for(self, given: DataSettings, interface: Interface) -> tuple[DataSettings, Taken]:
        """Fill in the settings that the user left open."""
        if self.folder is None:
            return given.with_defaults(), {}
        try:
            offered = dict(self._offered(self.folder, interface))
            taken = {name: item for name, item in offered.items() if _is_open(name, given) and item[0] is not None}
            return replace(given, **{name: value for name, (value, _) in taken.items()}).with_defaults(), taken
        except (AttributeError, LookupError, TypeError, ValueError, ZeroDivisionError, InputError) as error:
            raise InputError(
                f"No preprocessing can be taken from the configs in {self.folder}: {first_line(error).rstrip('.')}. "
                "Correct them, or set data.discover=false and state it in data.*."
            ) from error

    def decoding(self, given: DataSettings, interface: Interface) -> dict[str, Any]:
        """Return `Source.config`."""
        model, takes_text = self._model_config, "ids" in token_roles(interface)
        tasks = model.get("task_specific_params") if self.generates else None
        facts = {
            "generates": self.generates,
            "found_tokenizer": takes_text and given.tokenizer is None and self._has_tokenizer,
            "architecture": next(iter(model.get("architectures") or ()), None),
            "classes": model.get("id2label"),
            "prefixes": [task["prefix"] for task in (tasks or {}).values() if task.get("prefix")],
            "reduces_labels": any(map(self._preprocessor[0].get, ("do_reduce_labels", "reduce_labels"))),
        }
        if not (takes_text or self.generates) and (home := given.tokenizer or self.folder):
            with suppress(InputError):  # The score says so, if it needs an alphabet.
                facts |= _alphabet(str(home))
        return {name: value for name, value in facts.items() if value}

    @property
    def _has_tokenizer(self) -> bool:
        return any(self.folder and (self.folder / name).is_file() for name in ("tokenizer.json", "vocab.txt"))

    @property
    def _preprocessor(self) -> tuple[dict[str, Any], str]:
        """Newer versions of transformers keep it inside the processor's config."""
        if own := self.config("preprocessor_config.json"):
            return own, "preprocessor_config.json"
        whole = self.config("processor_config.json")
        return whole.get("image_processor") or whole.get("feature_extractor") or {}, "processor_config.json"

    def _offered(self, folder: Path, interface: Interface) -> Iterator[tuple[str, tuple[Any, Path]]]:
        if "ids" in token_roles(interface) and self._has_tokenizer:
            yield "tokenizer", (str(folder), folder)
        (config, name), values = self._preprocessor, dict[str, Any]()
        if "sampling_rate" in config:
            bands = config.get("feature_size", 1)
            values = {"sample_rate": config["sampling_rate"], "standardize": config.get("do_normalize")}
            values["mel_bands"] = bands if bands > 1 else None
        elif config:
            values = _fitting(_of_transformers(config), interface)
        elif timm := self._model_config.get("pretrained_cfg"):
            values, name = _fitting(_of_timm(timm), interface), "config.json"
        yield from ((setting, (value, folder / name)) for setting, value in values.items())


def notes_on(taken: Taken, used: Collection[str]) -> Iterator[str]:
    by_file: dict[Path, list[str]] = {}
    for name, (value, file) in taken.items():
        if name in used:
            stated = "the tokenizer" if name == "tokenizer" else f"data.{name}={str(value).lower().replace(' ', '')}"
            by_file.setdefault(file, []).append(stated)
    for file, settings in by_file.items():
        where = "the model's folder" if file.is_dir() else f"the model's {file.name}"
        yield f"Taken from {where}: {', '.join(settings)}."


def _is_open(name: str, given: DataSettings) -> bool:
    """A published size fits neither another resize nor another crop, and its mean fits no other `pixel_max`."""
    if name in _GEOMETRY and (given.resize != "auto" or given.crop is not None):
        return False
    if name in _VALUES and given.pixel_max is not None:
        return False
    return name == "resize" or getattr(given, name) is None


def _of_transformers(config: Mapping[str, Any]) -> dict[str, Any]:
    kind = str(config.get("image_processor_type") or config.get("feature_extractor_type")).lower()
    crop = config.get("crop_size") if config.get("do_center_crop", True) else None
    crop = [crop["height"], crop["width"]] if isinstance(crop, Mapping) else crop
    size, limit = config.get("size") if config.get("do_resize", True) else "none", config.get("max_size")
    if isinstance(size, Mapping):
        limit = size.get("longest_edge", limit)
        size = [size["height"], size["width"]] if "height" in size else size.get("shortest_edge")
    elif isinstance(size, int) and not (crop or limit or any(name in kind for name in _KEEPING_THE_ASPECT)):
        size = [size, size]
    if isinstance(size, int) and (share := config.get("crop_pct")):
        size, crop = (int(size / share), size) if size < _UNCROPPED_FROM else ([size, size], None)
    normalizes = config.get("do_normalize", True) and "image_mean" in config
    return {
        "resize": size,
        "crop": crop,
        "max_side": limit,
        "interpolation": _FILTERS.get(config.get("resample", -1)),
        "pixel_max": round(255 * (config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1), 6),
        "mean": config["image_mean"] if normalizes else 0,
        "std": config.get("image_std") if normalizes else 1,
        "channel_order": "bgr" if config.get("do_flip_channel_order") else None,
    }


def _of_timm(config: Mapping[str, Any]) -> dict[str, Any]:
    crop = list(config["input_size"][1:])
    sides = [int(side / config.get("crop_pct", 1)) for side in crop]
    resize = sides if config.get("crop_mode") == "squash" or sides[0] != sides[1] else sides[0]
    return {"resize": resize, "crop": crop} | {name: config.get(name) for name in ("interpolation", "mean", "std")}


def _fitting(values: dict[str, Any], interface: Interface) -> dict[str, Any]:
    """An export may have its own size built in, or take bytes and scale them itself."""
    spec = next((spec for spec in interface.inputs if len(spec.shape or ()) == 4), None)
    if spec is None or spec.shape is None:
        return values
    declared = [fixed(size) for size in (spec.shape[1:3] if spec.shape[3] in (1, 3) else spec.shape[2:])]
    size = values["crop"] or (values["resize"] if isinstance(values["resize"], list) else None)
    if any(declared) and declared != ([size, size] if isinstance(size, int) else size):
        values = values | dict.fromkeys(_GEOMETRY) | {"resize": None if values["crop"] else "stretch"}
    return values if is_float(spec) else values | dict.fromkeys(_VALUES)


def _alphabet(home: str) -> dict[str, Any]:
    """Return a CTC model's symbols by number. The blank and other special ones are empty."""
    if (file := fetch_file(home.removesuffix("/vocab.json"), "vocab.json")) is None:
        return {}
    vocabulary = read_config(file)
    if not all(isinstance(number, int) and 0 <= number < _MAX_SYMBOLS for number in vocabulary.values()):
        return {}  # One for each language.
    config = read_config(own) if (own := fetch_file(home.removesuffix("/vocab.json"), "tokenizer_config.json")) else {}
    delimiter, symbols = config.get("word_delimiter_token", "|"), [""] * (max(vocabulary.values(), default=-1) + 1)
    for symbol, number in vocabulary.items():
        is_special = len(symbol) > 2 and symbol[0] + symbol[-1] in ("<>", "[]")
        symbols[number] = " " if symbol == delimiter else "" if is_special else symbol.replace("▁", " ")
    return {"alphabet": symbols}
