"""Where samples come from, and how they are scored."""

import math
import re
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any

from quantmill.errors import InputError, require_choice, require_positive, suggest
from quantmill.plugins import Registry

RESIZE_MODES = ("auto", "none", "stretch", "letterbox", "letterbox_top_left")
BOX_FORMATS = ("auto", "yolov5", "yolov8", "yolox", "detr", "detr_sigmoid", "xyxy", "yxyx")
# Traits: `auto`, the rank among the metrics that eval.score=auto tries; `higher_is_better`, for a plain function.
METRICS: Registry[Any] = Registry("eval.score", "quantmill.metrics")
MAX_SIDE = 16384
_DEFAULTS = {"interpolation": "bilinear", "pixel_max": 1.0, "channel_order": "rgb", "sample_rate": 16000}
_DOTTED_PATH = re.compile(r"\w+(\.\w+)+")


@dataclass(frozen=True)
class DataSettings:
    """A field typed `Any` takes several forms, which neither OmegaConf nor `build` can express as a union.

    A None leaves a setting to the configs beside the model. Readers get it filled in, by `with_defaults` at the latest.
    """

    path: str | None = None
    labels: str | None = None  # Boxes, masks, transcripts or translations. By default, they are looked for.
    discover: bool = True  # Whether the files beside the model and the data are looked for. Off in earlier configs.
    samples: int = 128
    batch_size: int = 8
    fill: dict[str, Any] = field(default_factory=dict)  # Values for the inputs that the data does not hold.
    loader: dict[str, Any] = field(default_factory=lambda: {"_target_": None})  # Other keys are its arguments.

    # Images
    resize: Any = "auto"  # One of RESIZE_MODES, the shorter side, or [height, width].
    crop: Any = None  # A side or [height, width]; by default the model's.
    max_side: int | None = None  # A limit on the longer side, where `resize` is the shorter.
    interpolation: str | None = None
    pixel_max: float | None = None  # The value of white, before mean and std.
    mean: Any = None  # A number, or one a channel.
    std: Any = None
    channel_order: str | None = None
    layout: str = "auto"

    # Tables and text
    columns: Any = None  # Names, or positions from 1.
    label_column: Any = None
    tokenizer: str | None = None
    max_length: int | None = None
    text_unit: str = "auto"
    prefix: str | None = None  # Put before each text, as T5 needs to know its task.
    generated_share: float = 0.5  # Of a chat model's samples, the least share that it writes itself.

    # Audio
    sample_rate: int | None = None
    seconds: float = 10.0
    standardize: bool | None = None
    mel_bands: int | None = None

    def __post_init__(self) -> None:
        for name in (
            "samples",
            "batch_size",
            "pixel_max",
            "sample_rate",
            "seconds",
            "max_length",
            "max_side",
            "mel_bands",
        ):
            if (value := getattr(self, name)) is not None:
                require_positive(f"data.{name}", value)
        if not 0 <= self.generated_share <= 1:
            raise InputError(f"data.generated_share is {self.generated_share}. Give a share from 0 to 1.")
        if self.interpolation is not None:
            require_choice("data.interpolation", self.interpolation, ["bilinear", "bicubic", "lanczos", "nearest"])
        if self.channel_order is not None:
            require_choice("data.channel_order", self.channel_order, ["rgb", "bgr"])
        require_choice("data.layout", self.layout, ["auto", "nchw", "nhwc"])
        require_choice("data.text_unit", self.text_unit, ["auto", "line", "window"])
        # Through vars(), as the class is frozen.
        vars(self)["resize"] = _resize("data.resize", self.resize)
        vars(self)["crop"] = _size("data.crop", self.crop)
        vars(self)["mean"] = _per_channel("data.mean", self.mean)
        vars(self)["std"] = _per_channel("data.std", self.std)
        for value in [] if self.std is None else as_list(self.std):
            require_positive("data.std", value)
        if self.columns is not None:
            vars(self)["columns"] = [_column("data.columns", column) for column in as_list(self.columns)]
        if self.label_column is not None:
            vars(self)["label_column"] = _column("data.label_column", self.label_column)
        _check_loader(self.loader)

    def with_defaults(self) -> "DataSettings":
        unset: dict[str, Any] = {name: value for name, value in _DEFAULTS.items() if getattr(self, name) is None}
        return replace(self, **unset)


@dataclass(frozen=True)
class EvalSettings:
    path: str | None = None
    labels: str | None = None
    resize: Any = None  # By default as in `data`.
    crop: Any = None
    score: str = "auto"  # auto, none, one of METRICS, or the dotted path of the user's own.
    output: str | None = None
    higher_is_better: bool = True  # Of the user's own score.
    boxes: str = "auto"  # One of BOX_FORMATS: how a detector's outputs are decoded.

    def __post_init__(self) -> None:
        require_choice("eval.boxes", self.boxes, BOX_FORMATS)
        if self.resize is not None:
            vars(self)["resize"] = _resize("eval.resize", self.resize)
        vars(self)["crop"] = _size("eval.crop", self.crop)
        if not self.has_own_score and self.score not in (names := ["auto", "none", *METRICS.names()]):
            raise InputError(
                f"eval.score cannot be '{self.score}'. {suggest(self.score, names)} "
                "Your own function goes by its dotted path, as in my_module.my_score."
            )

    @property
    def has_own_score(self) -> bool:
        return bool(_DOTTED_PATH.fullmatch(self.score))


def as_list(value: Any) -> list[Any]:
    """Return the items of a setting that takes one value or several."""
    return list(value) if isinstance(value, list | tuple) else [value]


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0


def _resize(key: str, value: Any) -> Any:
    if value is None or isinstance(value, str):
        require_choice(key, "null" if value is None else value, RESIZE_MODES)
        return value
    return _size(key, value)


def _size(key: str, value: Any) -> int | list[int] | None:
    if value is None:
        return None
    sides = as_list(value)
    if len(sides) not in (1, 2) or not all(_is_count(side) and side <= MAX_SIDE for side in sides):
        raise InputError(f"{key} cannot be {value!r}. Give one side or [height,width], from 1 to {MAX_SIDE}.")
    return int(sides[0]) if len(sides) == 1 else [int(side) for side in sides]


def _per_channel(key: str, value: Any) -> float | list[float] | None:
    if value is None:
        return None
    items = as_list(value)
    if not items or not all(isinstance(item, Real) and math.isfinite(item) for item in items):
        raise InputError(f"{key} cannot be {value!r}. Give a number, or one for each channel, as in [0.5,0.5,0.5].")
    return float(items[0]) if len(items) == 1 else [float(item) for item in items]


def _column(key: str, value: Any) -> str | int:
    if not isinstance(value, str) and not _is_count(value):
        raise InputError(f"{key} cannot be {value!r}. Give a column's name, or its position counted from 1.")
    return value if isinstance(value, str) else int(value)


def _check_loader(loader: dict[str, Any]) -> None:
    target = loader.get("_target_")
    if target is None and set(loader) <= {"_target_"}:
        return
    if not isinstance(target, str) or not _DOTTED_PATH.fullmatch(target):
        raise InputError(f"data.loader._target_ cannot be {target!r}. Give a dotted path, as in my_module.my_loader.")
