"""Magika and RapidOCR, as their makers ship them on PyPI. The OCR images are rendered text."""

import random
import sysconfig
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import chain, zip_longest
from pathlib import Path

import numpy as np
from entry import Entry, Settings
from PIL import Image, ImageDraw, ImageFont

_MAGIKA_END, _MAGIKA_BLOCK, _MAGIKA_PADDING = 1024, 4096, 256
Render = Callable[[list[str], random.Random], Image.Image]


def magika_features(path: Path) -> list[int]:
    """The first and last bytes of a file without the white space around it, as Magika's own client reads them."""
    content = path.read_bytes()
    start, end = content[:_MAGIKA_BLOCK].lstrip()[:_MAGIKA_END], content[-_MAGIKA_BLOCK:].rstrip()[-_MAGIKA_END:]
    return [*start, *[_MAGIKA_PADDING] * (2 * _MAGIKA_END - len(start) - len(end)), *end]


def varied_files(count: int) -> list[Path]:
    """Take installed files from each suffix in turn, or nearly all would be Python."""
    by_suffix = defaultdict(list)
    for path in sorted(Path(sysconfig.get_path("purelib")).rglob("*.*")):
        if len(by_suffix[path.suffix]) < count and path.is_file() and 64 < path.stat().st_size < 2**20:
            by_suffix[path.suffix].append(path)
    chance = random.Random(0)
    rounds = zip_longest(*(chance.sample(paths, len(paths)) for paths in by_suffix.values()))
    return chance.sample([path for path in chain.from_iterable(rounds) if path is not None][:count], count)


def magika(entry: Entry) -> Settings:
    entry.copy_shipped_model("magika", "magika/models/standard_v3_3/model.onnx")
    distinct = dict.fromkeys(tuple(magika_features(path)) for path in varied_files(320))
    features = np.array(list(distinct)[:256], np.int32)
    np.savez(entry.folder / "fit.npz", bytes=features[:160])
    np.savez(entry.folder / "judge.npz", bytes=features[160:])
    return {"data.path": entry.folder / "fit.npz", "eval.path": entry.folder / "judge.npz"}


def colour(chance: random.Random, low: int, high: int) -> tuple[int, ...]:
    return tuple(chance.randint(low, high) for _ in range(3))


def line_image(words: list[str], chance: random.Random, width: int) -> Image.Image:
    image = Image.new("RGB", (width, 48), colour(chance, 170, 255))
    font = ImageFont.load_default(chance.randint(24, 36))
    ImageDraw.Draw(image).text((chance.randint(2, 10), 24), " ".join(words), colour(chance, 0, 90), font, anchor="lm")
    return image


def turned_line_image(words: list[str], chance: random.Random) -> Image.Image:
    return line_image(words, chance, 192).rotate(chance.choice([0, 180]))


def page_image(words: list[str], chance: random.Random) -> Image.Image:
    image = Image.new("RGB", (320, 320), colour(chance, 170, 255))
    top = chance.randint(5, 40)
    for start in range(0, len(words), 3):
        font = ImageFont.load_default(chance.randint(14, 28))
        text = " ".join(words[start : start + 3])
        ImageDraw.Draw(image).text((chance.randint(5, 80), top), text, colour(chance, 0, 90), font)
        top += chance.randint(32, 56)
    return image.rotate(chance.uniform(-6, 6), Image.Resampling.BILINEAR, fillcolor=image.getpixel((0, 0)))


def rapidocr(entry: Entry, file: str, render: Render, fit: int, judge: int) -> Settings:
    entry.copy_shipped_model("rapidocr", f"rapidocr/models/{file}")
    settings: Settings = {"data.resize": "none", "data.mean": 0.5, "data.std": 0.5, "data.channel_order": "bgr"}
    chance = random.Random(0)
    for key, part, count in (("data.path", "train", fit), ("eval.path", "dev", judge)):
        folder = settings[key] = entry.fresh_folder(part)
        for index, sentence in enumerate(entry.sentences(part, count, 24)):
            image = render(sentence.split(), chance)
            image.save(folder / f"{index:04}.png")
    return settings | {"data.crop": [image.height, image.width]}


MODELS = {
    "magika": magika,
    "rapidocr-detector": partial(rapidocr, file="PP-OCRv6_det_small.onnx", render=page_image, fit=64, judge=32),
    "rapidocr-classifier": partial(
        rapidocr, file="ch_ppocr_mobile_v2.0_cls_mobile.onnx", render=turned_line_image, fit=160, judge=96
    ),
    "rapidocr-recognizer": partial(
        rapidocr, file="PP-OCRv6_rec_small.onnx", render=partial(line_image, width=320), fit=80, judge=32
    ),
}
