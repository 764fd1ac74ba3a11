"""Image preprocessing: decode, resize, crop and normalize."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from quantmill.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile

MAX_PIXELS = 150_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM")
_LETTERBOX_GREY = 114
_WHITE_16 = 65535
_IMAGENET_CROP, _IMAGENET_RESIZE = 224, 256
_SLIGHTLY_LARGER = _IMAGENET_RESIZE / _IMAGENET_CROP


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


def uses_few_bits(image: "ImageFile") -> bool:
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

    def _sized(self, image: "Image", path: Path) -> "Image":
        from PIL import Image

        height, width = self._resized(image.height, image.width)
        if height * width > MAX_PIXELS:
            raise InputError(f"{path} would be resized to {height}x{width}, above the limit. Remove it, or crop it.")
        image = image.resize((width, height), Image.Resampling[self.interpolation.upper()])
        if self.crop is None:
            return image
        rows, columns = self.crop
        if self.resize == "letterbox":
            canvas = Image.new(image.mode, (columns, rows), (*[_LETTERBOX_GREY] * 3, 255)[: self.channels])
            canvas.paste(image, ((columns - width) // 2, (rows - height) // 2))
            return canvas
        if height < rows or width < columns:
            raise InputError(
                f"With resize={self.resize}, {path} is {height}x{width}, too small to crop to {rows}x{columns}. "
                "Raise the resize, or set it to auto."
            )
        top, left = round((height - rows) / 2), round((width - columns) / 2)
        return image.crop((left, top, left + columns, top + rows))

    def _resized(self, height: int, width: int) -> tuple[int, int]:
        if isinstance(self.resize, list):
            return self.resize[0], self.resize[1]
        if isinstance(self.resize, int):
            return _with_shorter_side(height, width, self.resize)
        if self.resize == "none" or self.crop is None:
            return height, width
        if self.resize == "stretch":
            return self.crop
        ratios = height / self.crop[0], width / self.crop[1]
        ratio = max(ratios) if self.resize == "letterbox" else min(ratios)
        if self.resize == "auto" and 1 <= ratio <= _SLIGHTLY_LARGER:
            return height, width
        if self.resize == "auto" and ratio > 1 and self.crop == (_IMAGENET_CROP, _IMAGENET_CROP):
            return _with_shorter_side(height, width, _IMAGENET_RESIZE)
        return max(1, round(height / ratio)), max(1, round(width / ratio))

    def __str__(self) -> str:
        size = "" if self.crop is None else f"{self.crop[0]}x{self.crop[1]}"
        steps = {
            "auto": f"resized if need be and centre-cropped to {size}",
            "none": f"centre-cropped to {size}" if size else "at their own size",
            "stretch": f"stretched to {size}",
            "letterbox": f"letterboxed to {size}",
        }.get(str(self.resize), f"resized to {self.resize}" + (size and f" and centre-cropped to {size}"))
        colours = "grey" if self.channels == 1 else ("BGR" if self.bgr else "RGB") + "A" * (self.channels == 4)
        values = f"0 to {self.pixel_max or 255:g}"
        if any(self.mean) or set(self.std) != {1}:
            mean, std = (",".join(f"{value:g}" for value in part) for part in (self.mean, self.std))
            values += f", mean [{mean}], std [{std}]"
        return f"{steps}, {colours}, {'NHWC' if self.channels_last else 'NCHW'}, {values}"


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
