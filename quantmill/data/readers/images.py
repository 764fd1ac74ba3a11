"""Image files, resized, cropped and normalized as the settings and the model's input ask."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from quantmill.data.input_shapes import fixed, is_float
from quantmill.data.io.folders import FileSource
from quantmill.data.io.image_labels import find_image_labels, without_masks
from quantmill.data.io.transcripts import find_transcripts
from quantmill.data.readers import READERS, Request
from quantmill.data.source import counted
from quantmill.errors import InputError
from quantmill.graph.interface import Dimension, Interface, TensorSpec
from quantmill.settings.data import DataSettings, as_list

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile

MAX_PIXELS = 150_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM")
_LETTERBOX_GREY = 114
_WHITE_16 = 65535
_ORIENTATION, _TURNED = 0x0112, (5, 6, 7, 8)
_IMAGENET_CROP, _IMAGENET_RESIZE = 224, 256
_SLIGHTLY_LARGER = _IMAGENET_RESIZE / _IMAGENET_CROP
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm")
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_DEFAULT_SIDE = 224  # For a dynamic size. A multiple of 32 suits networks that halve the image five times.


class Placement(NamedTuple):
    """Where a photo lies in the model's input. Sizes are (width, height)."""

    photo: tuple[int, int]
    resized: tuple[int, int]
    corner: tuple[int, int]  # Of the resized photo: positive in a letterbox, and negative where it is cropped.
    input: tuple[int, int]

    def to_photo(self, corners: np.ndarray) -> np.ndarray:
        """Turn rows of left, top, right and bottom from the input's pixels into the photo's."""
        photo, resized, corner = (np.tile(pair, 2) for pair in (self.photo, self.resized, self.corner))
        return np.asarray(((corners - corner) * photo / resized).clip(0, photo))


@dataclass(frozen=True)
class ImageTransform:
    resize: Any
    crop: tuple[int, int] | None  # Height and width; None leaves the size that resizing gave.
    interpolation: str
    channels: int
    bgr: bool
    channels_last: bool
    pixel_max: float | None  # None for an integer input, which takes the bytes as they are.
    mean: tuple[float, ...]
    std: tuple[float, ...]
    max_side: int | None = None

    def load(self, path: Path) -> np.ndarray:
        with open_image(path) as file:
            image = self._sized(_upright(file, {1: "L", 3: "RGB", 4: "RGBA"}[self.channels]), path)
            pixels = np.asarray(image).reshape(image.height, image.width, self.channels)
        if self.bgr:
            pixels = pixels[..., [2, 1, 0, 3][: self.channels]]
        values = pixels.transpose(2, 0, 1)
        if self.pixel_max is not None:
            mean, std = (np.array(part, np.float32)[:, None, None] for part in (self.mean, self.std))
            values = (values.astype(np.float32, order="C") / np.float32(255 / self.pixel_max) - mean) / std
        return values.transpose(1, 2, 0) if self.channels_last else values

    @property
    def is_letterbox(self) -> bool:
        return str(self.resize).startswith("letterbox")

    def place(self, size: tuple[int, int]) -> Placement:
        height, width = self._resized(size[1], size[0])
        rows, columns = self.crop or (height, width)
        corner = -round((width - columns) / 2), -round((height - rows) / 2)
        if self.is_letterbox:
            corner = ((columns - width) // 2, (rows - height) // 2) if self.resize == "letterbox" else (0, 0)
        return Placement(size, (width, height), corner, (columns, rows))

    def _sized(self, image: "Image", path: Path) -> "Image":
        from PIL import Image

        _, (width, height), (left, top), (columns, rows) = self.place(image.size)
        if height * width > MAX_PIXELS:
            raise InputError(f"{path} would be resized to {height}x{width}, above the limit. Remove it, or crop it.")
        image = image.resize((width, height), Image.Resampling[self.interpolation.upper()])
        if self.is_letterbox:
            canvas = Image.new(image.mode, (columns, rows), (*[_LETTERBOX_GREY] * 3, 255)[: self.channels])
            canvas.paste(image, (left, top))
            return canvas
        if height < rows or width < columns:
            raise InputError(
                f"With resize={self.resize}, {path} is {height}x{width}, too small to crop to {rows}x{columns}. "
                "Raise the resize, or set it to auto."
            )
        return image.crop((-left, -top, columns - left, rows - top))

    def _resized(self, height: int, width: int) -> tuple[int, int]:
        if isinstance(self.resize, list):
            return self.resize[0], self.resize[1]
        if isinstance(self.resize, int):
            fitting = round((self.max_side or MAX_PIXELS) * min(height, width) / max(height, width))
            return _with_shorter_side(height, width, max(min(self.resize, fitting), 1))
        if self.resize == "none" or self.crop is None:
            return height, width
        if self.resize == "stretch":
            return self.crop
        ratios = height / self.crop[0], width / self.crop[1]
        ratio = max(ratios) if self.is_letterbox else min(ratios)
        if self.resize == "auto" and 1 <= ratio <= _SLIGHTLY_LARGER:
            return height, width
        if self.resize == "auto" and ratio > 1 and self.crop == (_IMAGENET_CROP, _IMAGENET_CROP):
            return _with_shorter_side(height, width, _IMAGENET_RESIZE)
        return max(1, round(height / ratio)), max(1, round(width / ratio))

    def __str__(self) -> str:
        size = "" if self.crop is None else f"{self.crop[0]}x{self.crop[1]}"
        limit = f" and at most {self.max_side}" if self.max_side else ""
        steps = {
            "auto": f"resized if need be and centre-cropped to {size}",
            "none": f"centre-cropped to {size}" if size else "at their own size",
            "stretch": f"stretched to {size}",
            "letterbox": f"letterboxed to {size}",
            "letterbox_top_left": f"letterboxed to {size} at the top left",
        }.get(str(self.resize), f"resized to {self.resize}{limit}" + (size and f" and centre-cropped to {size}"))
        colours = "grey" if self.channels == 1 else ("BGR" if self.bgr else "RGB") + "A" * (self.channels == 4)
        values = f"0 to {self.pixel_max or 255:g}"
        if any(self.mean) or set(self.std) != {1}:
            mean, std = (",".join(f"{value:g}" for value in part) for part in (self.mean, self.std))
            values += f", mean [{mean}], std [{std}]"
        return f"{steps}, {colours}, {'NHWC' if self.channels_last else 'NCHW'}, {values}"


@READERS.register("image", suffixes=IMAGE_SUFFIXES, labels_csv=True)
class ImageSource(FileSource):
    warning = (
        "Found {files} that will be nearly black: {names}. In a 16- or 32-bit image, 65535 is white, and these "
        "use 12 bits or fewer. Scale the pixels to the full range, or give arrays prepared as in training."
    )

    def __init__(self, path: str, *, request: Request) -> None:
        self._spec, data = _image_input(request.interface, request.listing.root), request.settings
        self._transform = _transform(self._spec, data)
        super().__init__(without_masks(request.listing, data), data.label_column, self._transform)
        self.description = f"{counted(len(self), 'image')}, {self._transform}"
        used = {
            "interpolation": data.resize != "none",
            "pixel_max": is_float(self._spec),
            "channel_order": self._transform.channels > 1,
            "layout": not _is_plane(self._spec),
            "max_side": isinstance(data.resize, int),
        }
        self.settings_used = frozenset(["resize", "crop", "mean", "std", *(name for name in used if used[name])])
        if "generates" in request.config:
            self.annotate(find_transcripts(self.listing, request, True, self.warnings))
        else:
            self.annotate(find_image_labels(self.listing, request, self._size, self.warnings))

    @property
    def input_name(self) -> str:
        return self._spec.name

    @property
    def is_channels_last(self) -> bool:
        return self._transform.channels_last

    def size_of(self, pixels: np.ndarray) -> tuple[int, int]:
        """Return the width and the height of a batch."""
        height, width = pixels.shape[-3:-1] if self.is_channels_last else pixels.shape[-2:]
        return width, height

    def placement(self, index: int) -> Placement:
        return self._transform.place(self._size(index))

    def photo(self, index: int) -> "Image":
        with open_image(self._root / self._names[index]) as file:
            return _upright(file, "RGB")

    def _size(self, index: int) -> tuple[int, int]:
        """As the photo is shown, which its EXIF orientation may turn."""
        with open_image(self._root / self._names[index]) as file:
            with suppress(Exception):  # Damaged EXIF raises all kinds of errors.
                if file.getexif().get(_ORIENTATION, 1) in _TURNED and file.format != "TIFF":  # Pillow turns a TIFF.
                    return file.height, file.width
            return file.size

    def is_suspect(self, path: Path) -> bool:
        with open_image(path) as image:
            return _uses_few_bits(image)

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
    assert data.pixel_max and data.interpolation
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
    limit = data.max_side if isinstance(data.resize, int) else None
    return ImageTransform(
        data.resize, crop, data.interpolation, channels, bgr, channels_last, pixel_max, mean, std, limit
    )


def _per_channel(key: str, given: Any, neutral: float, channels: int) -> tuple[float, ...]:
    values = as_list(neutral if given is None else given)
    if len(values) not in (1, channels):
        raise InputError(
            f"{key} has {len(values)} values, but the model takes {counted(channels, 'channel')}. Match them."
        )
    return tuple(values * (channels // len(values)))


@contextmanager
def open_image(path: Path) -> Iterator["ImageFile"]:
    """Open an image, reading only its header. Any failure to decode it names the file."""
    from PIL import Image

    too_large = InputError(f"{path} has over {MAX_PIXELS:,} pixels, which is the limit. Scale it down or remove it.")
    try:
        with warnings.catch_warnings(action="ignore"), _open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            yield image
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        reason = "it is empty or in no known format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise InputError(f"{path} cannot be read as an image: {reason}. Replace it or remove it.") from error


def _open(path: Path) -> "ImageFile":
    from PIL import Image

    try:
        return Image.open(path, formats=_FORMATS)
    except Image.UnidentifiedImageError:
        # Pillow reads a JPEG's resolution from EXIF while opening it, and gives up on the file if that is damaged.
        return Image.open(io.BytesIO(path.read_bytes().replace(b"Exif\0\0", bytes(6), 1)), formats=["JPEG"])


def _uses_few_bits(image: "ImageFile") -> bool:
    """Return whether an image of 16 bits or more uses at most 12. Refuse one whose pixels have no known range."""
    if image.mode == "F":
        raise ValueError("its pixels are floats of unknown range, which belong in an .npy")
    if image.mode.startswith("I"):
        pixels = np.asarray(image)
        low, high = int(pixels.min()), int(pixels.max())
        if low < 0 or high > _WHITE_16:
            raise ValueError(f"its pixels run from {low} to {high}, beyond 0 to {_WHITE_16}, and belong in an .npy")
        return 0 < high < 2**12
    # Pillow opens 16-bit colour as 8-bit, keeping the high byte. Only the decoder's raw mode tells of it.
    return any(";16" in str(tile.args) for tile in image.tile) and np.asarray(image.convert("RGB")).max() < 2**4


def _with_shorter_side(height: int, width: int, side: int) -> tuple[int, int]:
    shorter = min(height, width)
    return height * side // shorter, width * side // shorter


def _upright(image: "Image", mode: str) -> "Image":
    from PIL import Image, ImageOps

    image.load()
    # Damaged EXIF raises all kinds of errors. Pillow turns the pixels before it rewrites the tags, where most occur.
    with suppress(Exception):
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # Pillow's own conversion clips 16 bits instead of scaling them.
        image = Image.fromarray(((np.asarray(image).astype(np.int32).clip(0, _WHITE_16) + 128) // 257).astype(np.uint8))
    if image.has_transparency_data and mode != "RGBA":  # The colour under a transparent pixel is arbitrary.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(mode)
