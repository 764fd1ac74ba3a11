"""Small models that do a whole task on data that the tests draw."""

import json

import numpy as np
from PIL import Image

from tests.support.models import model_from

SIDE, CATEGORIES = 64, {7: "red", 3: "green <b>", 12: "blue"}
COLOURS = {7: (255, 0, 0), 3: (0, 255, 0), 12: (0, 0, 255)}
PIXELS = dict(data__resize="letterbox", data__mean=0)


def draw_squares(folder, count, seed=0):
    """Photos of 128 x 96 with squares on the grid of their letterbox. Return each one's (category, left, top)."""
    chance, drawn = np.random.default_rng(seed), {}
    folder.mkdir(parents=True)
    for name in (f"{seed}_{number}.png" for number in range(count)):
        pixels = chance.integers(100, 130, (96, 128, 3), np.uint8)
        drawn[name] = [
            (int(chance.choice([*CATEGORIES])), 16 * (cell % 8), 16 * (cell // 8))
            for cell in chance.choice(48, 3, False).tolist()
        ]
        for category, left, top in drawn[name]:
            pixels[top : top + 16, left : left + 16] = COLOURS[category]
        Image.fromarray(pixels).save(folder / name)
    return drawn


def write_coco(file, drawn):
    images = [{"id": 50 + at, "file_name": name, "width": 128, "height": 96} for at, name in enumerate(drawn)]
    rows = [(image["id"], *square) for image in images for square in drawn[image["file_name"]]]
    boxes = [
        {"id": at + 1, "image_id": image, "category_id": kind, "bbox": [left, top, 16, 16], "area": 256, "iscrowd": 0}
        for at, (image, kind, left, top) in enumerate(rows)
    ]
    categories = [{"id": number, "name": name} for number, name in CATEGORIES.items()]
    file.write_text(json.dumps({"images": images, "annotations": boxes, "categories": categories}))
    return file


def write_yolo(folder, drawn):
    folder.mkdir(parents=True, exist_ok=True)
    for name, squares in drawn.items():
        lines = [
            f"{sorted(CATEGORIES).index(kind)} {(x + 8) / 128} {(y + 8) / 96} {16 / 128} {16 / 96}"
            for kind, x, y in squares
        ]
        (folder / name).with_suffix(".txt").write_text("\n".join(lines))
    return folder


def _colour_weights():
    return np.float32([[-1, 2, -1], [2, -1, -1], [-1, -1, 2]])  # In the order of the categories' numbers.


def detector(offset=0.0):
    """As YOLOX. With `offset`, a huge constant channel spoils the scale between its last two layers."""
    first = np.vstack([np.eye(3), np.zeros((1, 3))])[:, :, None, None] * np.ones((8, 8)) / 64
    second = np.zeros((8, 4))
    second[5:, :3] = 6 * _colour_weights()
    constants = dict(
        first=first,
        lift=[0, 0, 0, offset],
        second=second[:, :, None, None],
        bias=[0.5, 0.5, -1e-3, -1e-3, 6, -7, -7, -7],
    )
    return model_from(
        """g (float[n,3,64,64] x) => (float[n,84,8] y) {
        a = Conv(x, same)  b = Conv(a, same)  c = Conv(b, same)  d = Conv(c, same)
        means = Conv<strides=[8,8]>(d, first, lift)  raw = Conv(means, second, bias)
        flat = Reshape(raw, rows)
        box, sure = Split<axis=1>(flat, halves)  chance = Sigmoid(sure)  both = Concat<axis=1>(box, chance)
        grids = Pad(both, coarse)  y = Transpose<perm=[0,2,1]>(grids) }""",
        **{name: np.float32(values) for name, values in constants.items()},
        same=np.eye(3, dtype=np.float32)[:, :, None, None],
        rows=np.array([0, 8, 64]),
        halves=np.array([4, 4]),
        coarse=np.array([0, 0, 0, 0, 0, 20]),
    )


def segmenter():
    """Class 0 is the background, and the others are in the order of the categories' numbers."""
    weights = np.vstack([np.zeros((1, 3)), _colour_weights()]).astype(np.float32)[:, :, None, None]
    return model_from(
        "g (float[n,3,64,64] x) => (float[n,4,64,64] y) { y = Conv(x, w, b) }", w=weights, b=np.float32([1, 0, 0, 0])
    )
