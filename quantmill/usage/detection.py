"""Decodes a detector's outputs into boxes, in the pixels of its input."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from quantmill.data.io.boxes import Boxes

Outputs = Mapping[str, np.ndarray]
Size = tuple[int, int]  # Width and height.

_MAX_BOXES = 300  # For a photo, as in YOLO's own validation.
_MIN_SCORE, _MAX_OVERLAP, _MAX_CANDIDATES = 0.01, 0.65, 3000
_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))
_ANCHORS_A_CELL = 3
_MOST_IN_SHARES = 2.0  # Boxes whose coordinates are all below this are in shares of the input.
_SLACK = 0.05  # A quantized probability may overshoot.


@dataclass(frozen=True)
class Decoder:
    format: str
    classes: int | None  # Unknown where the model gives each box one class.
    decode: Callable[[Outputs, Size, int], Iterator[Boxes]]  # For each sample of a batch of that many.


def find_decoder(outputs: Outputs, size: Size, count: int, wanted: str, architecture: str = "") -> Decoder | None:
    """`outputs` are the float model's for one batch. `wanted` is `eval.boxes`."""
    arrays = {name: array for name, array in outputs.items() if isinstance(array, np.ndarray) and array.dtype != object}
    finders = partial(_of_queries, architecture=architecture), _of_grids, _of_lists, _of_rows
    found = (finder(arrays, size, count, wanted) for finder in finders)
    return next((item for item in found if item and wanted in ("auto", item.format)), None)


def _of_grids(outputs: Outputs, size: Size, count: int, wanted: str) -> Decoder | None:
    """YOLO gives a prediction for each cell of a few grids, or for three anchors in each."""
    cells = {len(_grid(size, strides)[0]) for strides in _STRIDES}
    # A model that also segments appends a coefficient for each of its prototype masks.
    extra = next((array.shape[1] for array in outputs.values() if array.ndim == 4 and array.shape[1] == 32), 0)
    for name, array in outputs.items():
        if array.ndim != 3 or array.dtype.kind != "f" or wanted not in ("auto", "yolov5", "yolov8", "yolox"):
            continue
        is_transposed = array.shape[2] in cells if wanted == "auto" else array.shape[2] > array.shape[1]
        rows = array.transpose(0, 2, 1) if is_transposed else array
        scores = rows[..., 4 : rows.shape[2] - extra]
        if not scores.size or not (abs(scores - 0.5) <= 0.5 + _SLACK).all():
            continue
        # YOLOX's own export gives offsets in each cell, and the logarithms of sizes, some of which are negative.
        is_undecoded = rows[..., 2:4].min() < 0 and np.median(rows[..., 0]) < _MOST_IN_SHARES
        if wanted != "auto":
            if is_undecoded and wanted != "yolox":
                continue
            form = wanted
        elif is_transposed:
            form = "yolov8"
        elif rows.shape[1] in cells:
            form = "yolox" if is_undecoded else "yolov5"
        elif rows.shape[1] / _ANCHORS_A_CELL in cells:
            form = "yolov5"
        else:
            continue
        classes = scores.shape[2] - (form != "yolov8")
        if classes and (form != "yolox" or rows.shape[1] in cells):
            in_shares = form != "yolox" and rows[..., :4].max() < _MOST_IN_SHARES
            return Decoder(form, classes, partial(_decode_grids, name, form, is_transposed, classes, in_shares))
    return None


def _decode_grids(
    name: str, form: str, is_transposed: bool, classes: int, in_shares: bool, outputs: Outputs, size: Size, count: int
) -> Iterator[Boxes]:
    for rows in outputs[name][:count]:
        rows = (rows.T if is_transposed else rows).astype(np.float32)
        centres, sides = rows[:, :2], rows[:, 2:4]
        scores = rows[:, 4 : 4 + classes] if form == "yolov8" else rows[:, 4:5] * rows[:, 5 : 5 + classes]
        if form == "yolox":
            places, strides = next(grid for each in _STRIDES if len((grid := _grid(size, each))[0]) == len(rows))
            centres, sides = (centres + places) * strides, np.exp(sides.clip(max=20)) * strides
        corners = _corners(centres, sides) * (np.tile(size, 2) if in_shares else 1)
        yield _suppressed(Boxes(corners, scores.argmax(1), scores.max(1)))


@cache
def _grid(size: Size, strides: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return each cell's column and row, and its stride."""
    grids = [np.indices([math.ceil(side / stride) for side in size[::-1]])[::-1].reshape(2, -1).T for stride in strides]
    return np.concatenate(grids), np.repeat(strides, list(map(len, grids)))[:, None]


def _of_queries(outputs: Outputs, size: Size, count: int, wanted: str, architecture: str) -> Decoder | None:
    """DETR gives a box in shares and a logit for each class, for each of its queries."""
    floats = {name: array for name, array in outputs.items() if array.ndim == 3 and array.dtype.kind == "f"}
    boxes = next((name for name, a in floats.items() if a.shape[2] == 4 and (abs(a - 0.5) < 0.5 + _SLACK).all()), None)
    others = [name for name in floats if boxes not in (name, None) and floats[name].shape[1] == floats[boxes].shape[1]]
    logits = next((name for name in others if "logit" in name.lower()), others[0] if len(others) == 1 else None)
    if boxes is None or logits is None:
        return None
    if wanted == "auto":
        # Under a softmax the last class is "no object", which most queries choose. Later variants score each class.
        array = floats[logits]
        has_softmax = (array.argmax(2) == array.shape[2] - 1).mean() > 0.25 and array[..., -1].max() > 0
        wanted = "detr" if has_softmax or architecture.startswith(("Detr", "Yolos", "TableTr")) else "detr_sigmoid"
    form = "detr" if wanted == "detr" else "detr_sigmoid"
    return Decoder(form, floats[logits].shape[2] - (form == "detr"), partial(_decode_queries, boxes, logits, form))


def _decode_queries(boxes: str, logits: str, form: str, outputs: Outputs, size: Size, count: int) -> Iterator[Boxes]:
    from scipy.special import expit, softmax

    for shares, rows in zip(outputs[boxes][:count], outputs[logits].astype(np.float32), strict=False):
        corners = _corners(shares[:, :2], shares[:, 2:]) * np.tile(size, 2)
        if form == "detr":
            scores = softmax(rows, axis=1)[:, :-1]
            yield _best(Boxes(corners, scores.argmax(1), scores.max(1)))
        else:
            queries, classes = np.indices(rows.shape).reshape(2, -1)
            yield _best(Boxes(corners[queries], classes, expit(rows).ravel()))


def _of_lists(outputs: Outputs, size: Size, count: int, wanted: str) -> Decoder | None:
    """After NMS, boxes, scores and classes are outputs of their own, or the scores are the boxes' fifth column."""

    def named(*words: str) -> str | None:
        found = (name for word in words for name in outputs if word in name.lower() and "raw" not in name.lower())
        return next((name for name in found if "num" not in name.lower()), None)

    sized = [name for name, array in outputs.items() if array.ndim in (2, 3) and array.shape[-1] in (4, 5)]
    if (boxes := next((name for name in sized if name == named("box", "det")), next(iter(sized), None))) is None:
        return None
    beside = [name for name, array in outputs.items() if array.shape == outputs[boxes].shape[:-1]]
    classes = named("label", "class") or next((name for name in beside if outputs[name].dtype.kind in "iu"), None)
    scores = named("score", "conf") or next((name for name in beside if name != classes), None)
    if classes not in beside or (scores not in beside and outputs[boxes].shape[-1] == 4):
        return None
    # TensorFlow's detectors give the top first.
    form = wanted if wanted != "auto" else "yxyx" if boxes.startswith(("detection_boxes", "TFLite")) else "xyxy"
    valid = next((name for name in outputs if "num" in name.lower() and outputs[name].size == count), None)
    names = boxes, str(classes), scores if scores in beside else None, valid
    return Decoder(form, None, partial(_decode_lists, *names, form)) if form in ("xyxy", "yxyx") else None


def _decode_lists(
    boxes: str, classes: str, scores: str | None, valid: str | None, form: str, outputs: Outputs, size: Size, count: int
) -> Iterator[Boxes]:
    is_batched = outputs[boxes].ndim == 3
    for at in range(count):
        rows, kinds = (outputs[name][at] if is_batched else outputs[name] for name in (boxes, classes))
        sure = rows[:, 4] if scores is None else outputs[scores][at] if is_batched else outputs[scores]
        found = Boxes(_in_pixels(rows[:, :4], form, size), kinds.round().astype(np.int64), sure)
        yield _best(found if valid is None else found.where(np.arange(int(outputs[valid].flat[at]))))


def _of_rows(outputs: Outputs, size: Size, count: int, wanted: str) -> Decoder | None:
    """After NMS, a row is the corners, the score and the class; or the sample, the corners, the class and the score."""
    for name, array in outputs.items():
        is_by_sample = array.ndim == 3 and array.shape[2] == 6
        if array.dtype.kind == "f" and (is_by_sample or (array.ndim == 2 and array.shape[1] == 7)):
            kinds, scores = array[..., 5], array[..., 4 if is_by_sample else 6]
            if (kinds == kinds.round()).all() and (abs(scores - 0.5) <= 0.5 + _SLACK).all():
                form = "yxyx" if wanted == "yxyx" else "xyxy"
                return Decoder(form, None, partial(_decode_rows, name, form))
    return None


def _decode_rows(name: str, form: str, outputs: Outputs, size: Size, count: int) -> Iterator[Boxes]:
    array = outputs[name]
    for at in range(count):
        rows = array[at] if array.ndim == 3 else array[array[:, 0].round() == at][:, [1, 2, 3, 4, 6, 5]]
        yield _best(Boxes(_in_pixels(rows[:, :4], form, size), rows[:, 5].round().astype(np.int64), rows[:, 4]))


def _in_pixels(boxes: np.ndarray, form: str, size: Size) -> np.ndarray:
    corners = boxes[:, [1, 0, 3, 2]] if form == "yxyx" else boxes
    return corners * np.tile(size, 2) if corners.max(initial=0) < _MOST_IN_SHARES else corners


def _corners(centres: np.ndarray, sides: np.ndarray) -> np.ndarray:
    return np.concatenate([centres - sides / 2, centres + sides / 2], axis=1, dtype=np.float64)


def _best(boxes: Boxes, most: int = _MAX_BOXES) -> Boxes:
    boxes = boxes.where((boxes.scores > _MIN_SCORE) & np.isfinite(boxes.corners).all(1))
    return boxes.where(np.argsort(-boxes.scores, kind="stable")[:most])


def _suppressed(boxes: Boxes) -> Boxes:
    """Non-maximum suppression, class by class."""
    boxes, kept = _best(boxes, _MAX_CANDIDATES), list[int]()
    waiting = np.arange(len(boxes.scores))
    while len(waiting) and len(kept) < _MAX_BOXES:
        kept.append(best := waiting[0])
        waiting = waiting[1:]
        overlap = overlaps(boxes.corners[[best]], boxes.corners[waiting])[0]
        waiting = waiting[(overlap <= _MAX_OVERLAP) | (boxes.classes[waiting] != boxes.classes[best])]
    return boxes.where(np.array(kept, np.int64))


def overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the intersection over union (IoU) of each box in `first` with each in `second`."""
    near, far = np.maximum(first[:, None, :2], second[:, :2]), np.minimum(first[:, None, 2:], second[:, 2:])
    shared = (far - near).clip(0).prod(2)
    areas = [(boxes[:, 2:] - boxes[:, :2]).clip(0).prod(1) for boxes in (first, second)]
    return np.asarray(shared / np.maximum(areas[0][:, None] + areas[1] - shared, 1e-9))
