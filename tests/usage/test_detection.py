"""Each format holds the same two boxes in a 64 x 32 input, and YOLO's also a weaker duplicate of the first."""

import numpy as np
import pytest

from quantmill.usage.detection import find_decoder

SIZE, CELLS = (64, 32), 32 + 8 + 2
CORNERS, CLASSES, SCORES = np.float32([[8, 4, 24, 20], [30, 10, 62, 30]]), np.array([2, 0]), np.float32([0.9, 0.6])
CENTRED = np.hstack([(CORNERS[:, :2] + CORNERS[:, 2:]) / 2, CORNERS[:, 2:] - CORNERS[:, :2]])
SHARES = np.tile(SIZE, 2).astype(np.float32)


def grid_rows(count):
    rows = np.zeros((count, 8), np.float32)
    rows[:, :4] = 20
    rows[[9, 37, 10]] = np.column_stack(
        [CENTRED[[0, 1, 0]], [1, 1, 0.5], np.eye(3)[CLASSES[[0, 1, 0]]] * SCORES[[0, 1, 0], None]]
    )
    return rows


def yolov8():
    rows = grid_rows(CELLS)
    return np.hstack([rows[:, :4], rows[:, 4:5] * rows[:, 5:]]).T[None]


def yolox():
    rows = grid_rows(CELLS)
    rows[:, :4], boxes = -0.3, rows[:, :4].copy()
    for at, (column, row, stride) in {9: (1, 1, 8), 37: (1, 1, 16), 10: (2, 1, 8)}.items():
        rows[at, :4] = *(boxes[at, :2] / stride - (column, row)), *np.log(boxes[at, 2:] / stride)
    return rows[None]


def queries(softmax):
    boxes, chances = np.vstack([CENTRED / SHARES, np.full((4, 4), 0.5)]), np.full((6, 3), 1e-7)
    chances[[0, 1], CLASSES] = SCORES
    logits = np.log(np.column_stack([chances, 1 - chances.sum(1)])) + 3 if softmax else np.log(chances / (1 - chances))
    return {"logits": logits[None], "pred_boxes": boxes[None], "last_hidden_state": np.zeros((1, 6, 16))}


PADDED = [np.concatenate([part, part[:1]])[None] for part in (CORNERS, SCORES, CLASSES)]
FORMATS = {
    "v5": ("yolov5", {"output0": grid_rows(3 * CELLS)[None]}),
    "decoded YOLOX": ("yolov5", {"output": grid_rows(CELLS)[None]}),
    "v8": ("yolov8", {"output0": yolov8()}),
    "v8 in shares": ("yolov8", {"output0": yolov8() / np.r_[SHARES, 1, 1, 1][:, None]}),
    "v8 with masks": (
        "yolov8",
        {"a": np.hstack([yolov8(), np.full((1, 32, CELLS), -5.0)]), "b": np.zeros((1, 32, 8, 16))},
    ),
    "YOLOX": ("yolox", {"output": yolox()}),
    "DETR": ("detr", queries(softmax=True)),
    "RT-DETR": ("detr_sigmoid", queries(softmax=False)),
    "v10": ("xyxy", {"output0": np.column_stack([CORNERS, SCORES, CLASSES])[None]}),
    "v7": ("xyxy", {"output": np.column_stack([[0, 0], CORNERS, CLASSES, SCORES])}),
    "torchvision": ("xyxy", {"3012": CORNERS, "3013": CLASSES, "3014": SCORES}),
    "MMDetection": ("xyxy", {"dets": np.column_stack([CORNERS, SCORES])[None], "labels": CLASSES[None]}),
    "with a count": (
        "xyxy",
        dict(zip(("det_boxes", "det_scores", "det_classes", "num_dets"), [*PADDED, np.array([[2]])], strict=True)),
    ),
    "TensorFlow": (
        "yxyx",
        {
            "detection_boxes": (CORNERS / SHARES)[None, :, [1, 0, 3, 2]],
            "detection_classes": CLASSES[None] * 1.0,
            "detection_scores": SCORES[None],
        },
    ),
}


@pytest.mark.parametrize(("form", "outputs"), FORMATS.values(), ids=FORMATS)
def test_each_format_is_recognized_and_gives_the_same_boxes(form, outputs):
    for wanted in ("auto", form):
        decoder = find_decoder(outputs, SIZE, 1, wanted)
        (boxes,) = decoder.decode(outputs, SIZE, 1)
        assert decoder.format == form and boxes.classes.tolist() == CLASSES.tolist()
        np.testing.assert_allclose(
            np.column_stack([boxes.corners, boxes.scores]), np.column_stack([CORNERS, SCORES]), atol=1e-3
        )


@pytest.mark.parametrize(
    "shapes", [[(1, 10)], [(1, 197, 64), (1, 64)], [(1, 3, 32, 64)], [(1, 56, CELLS)], [(1, 7)], [(1, 20, 6)]]
)
def test_other_outputs_are_no_boxes(shapes):
    outputs = {f"y{at}": np.random.default_rng(0).normal(size=shape) for at, shape in enumerate(shapes)}
    assert find_decoder(outputs, SIZE, 1, "auto") is None


def test_the_setting_decides_where_the_grids_are_unknown():
    outputs = {"output": grid_rows(100)[None]}
    assert find_decoder(outputs, SIZE, 1, "auto") is None and find_decoder(outputs, SIZE, 1, "yolov5").classes == 3


@pytest.mark.parametrize("wanted", ["yolov5", "yolov8", "detr", "xyxy"])
def test_a_format_that_the_values_rule_out_is_not_taken(wanted):
    assert find_decoder({"output": yolox()}, SIZE, 1, wanted) is None
