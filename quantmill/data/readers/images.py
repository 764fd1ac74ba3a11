"""Image folders, with preprocessing worked out from the settings and the model's input."""

from pathlib import Path
from typing import Any

import numpy as np

from quantmill.data.input_shapes import fixed, is_float
from quantmill.data.io.image_transform import ImageTransform, open_image, uses_few_bits
from quantmill.data.readers import READERS, Request
from quantmill.data.readers.file_source import FileSource
from quantmill.data.source import counted
from quantmill.errors import InputError
from quantmill.graph.interface import Dimension, Interface, TensorSpec
from quantmill.settings.data import DataSettings, as_list

_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm")
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_DEFAULT_SIDE = 224  # For a dynamic size. A multiple of 32 suits networks that halve the image five times.


@READERS.register("image", suffixes=_SUFFIXES, labels_csv=True)
class ImageSource(FileSource):
    warning = (
        "Found {files} that will be nearly black: {names}. In a 16- or 32-bit image, 65535 is white, and these "
        "use 12 bits or fewer. Scale the pixels to the full range, or give arrays prepared as in training."
    )

    def __init__(self, path: str, *, request: Request) -> None:
        self._spec, data = _image_input(request.interface, request.listing.root), request.settings
        self._transform = _transform(self._spec, data)
        super().__init__(request, self._transform)
        self.description = f"{counted(len(self), 'image')}, {self._transform}"
        used = {
            "interpolation": data.resize != "none",
            "pixel_max": is_float(self._spec),
            "channel_order": self._transform.channels > 1,
            "layout": not _is_plane(self._spec),
        }
        self.settings_used = frozenset(["resize", "crop", "mean", "std", *(name for name in used if used[name])])

    def is_suspect(self, path: Path) -> bool:
        with open_image(path) as image:
            return uses_few_bits(image)

    def load(self, path: Path) -> dict[str, np.ndarray]:
        values = self._transform.load(path)
        if _is_plane(self._spec):
            values = values.squeeze(-1 if self._transform.channels_last else 0)
        return {self._spec.name: values}


def _image_input(interface: Interface, root: Path) -> TensorSpec:
    usable = [spec for spec in interface.inputs if spec.dtype not in ("object", "bool", "int8")]
    for rank in (4, 3, None):
        for spec in usable:
            if (None if spec.shape is None else len(spec.shape)) == rank and spec.name != "pixel_mask":
                return spec
    raise InputError(
        f"{root} holds images, but the model takes {', '.join(map(str, interface.inputs))}, which is no image. "
        "Give an .npz with one array for each input."
    )


def _is_plane(spec: TensorSpec) -> bool:
    """Return whether the input is [batch, height, width], and not one image without a batch axis."""
    shape = spec.shape or ()
    return len(shape) == 3 and shape[0] != 3 and shape[2] not in (1, 3)


def _geometry(spec: TensorSpec, layout: str) -> tuple[bool, int, tuple[Dimension, ...]]:
    """Return whether channels come last, their number, and the declared height and width."""
    shape = (spec.shape or (None,) * 3)[-3:]
    if _is_plane(spec):
        return False, 1, shape[1:]
    first, last = (size in (1, 3, 4) or "chan" in str(size).lower() for size in (shape[0], shape[2]))
    channels_last = last and not first if layout == "auto" else layout == "nhwc"
    channels = fixed(shape[2] if channels_last else shape[0]) or 3
    if channels not in (1, 3, 4):
        raise InputError(
            f"As {'NHWC' if channels_last else 'NCHW'}, the model's input {spec} has {channels} channels, "
            "and an image has 1, 3 or 4. Check data.layout, or give the samples as an .npz."
        )
    return channels_last, channels, shape[:2] if channels_last else shape[1:]


def _crop(spec: TensorSpec, declared: tuple[Dimension, ...], data: DataSettings) -> tuple[int, int] | None:
    height, width = (fixed(size) for size in declared)
    if data.crop is not None:
        rows, columns = (as_list(data.crop) * 2)[:2]
        if height not in (None, rows) or width not in (None, columns):
            raise InputError(f"The crop is {rows}x{columns}, but the model takes {spec}. Leave crop unset.")
        return rows, columns
    if isinstance(data.resize, list):
        return height or data.resize[0], width or data.resize[1]
    if not height and not width and (isinstance(data.resize, int) or data.resize == "none"):
        return None
    return height or _DEFAULT_SIDE, width or _DEFAULT_SIDE


def _transform(spec: TensorSpec, data: DataSettings) -> ImageTransform:
    channels_last, channels, declared = _geometry(spec, data.layout)
    bgr = data.channel_order == "bgr" and channels > 1
    unset = data.mean is None and data.std is None
    if not is_float(spec) and not unset:
        raise InputError(f"The model takes {spec}, so pixels go in as they are. Leave data.mean and data.std unset.")
    mean = _per_channel("data.mean", data.mean, 0.0, channels)
    std = _per_channel("data.std", data.std, 1.0, channels)
    if max(mean) > data.pixel_max:
        raise InputError(
            f"data.mean is {data.mean}, but pixels run from 0 to {data.pixel_max:g}. "
            "For a mean and std on the scale of bytes, set data.pixel_max=255."
        )
    if unset and is_float(spec) and channels == 3 and data.pixel_max == 1:
        mean, std = (part[::-1] if bgr else part for part in (_IMAGENET_MEAN, _IMAGENET_STD))
    pixel_max = data.pixel_max if is_float(spec) else None
    crop = _crop(spec, declared, data)
    return ImageTransform(data.resize, crop, data.interpolation, channels, bgr, channels_last, pixel_max, mean, std)


def _per_channel(key: str, given: Any, neutral: float, channels: int) -> tuple[float, ...]:
    values = as_list(neutral if given is None else given)
    if len(values) not in (1, channels):
        raise InputError(
            f"{key} has {len(values)} values, but the model takes {counted(channels, 'channel')}. Match them."
        )
    return tuple(values * (channels // len(values)))
