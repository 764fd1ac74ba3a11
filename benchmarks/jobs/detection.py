"""YOLOX's mAP on COCO photos, by pycocotools. Runs in the peers' environment."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.ops import batched_nms

from benchmarks.jobs.scoring import session
from benchmarks.processes import Record

_SIDE, _STRIDES, _GREY = 416, (8, 16, 32), 114
_MIN_CONFIDENCE, _MAX_OVERLAP = 0.01, 0.65


def score(model: str, source: str, coco: str) -> Record:
    truth, runner, teacher = COCO(Path(coco, "instances_val.json")), session(model), session(source)
    classes, found, energies = sorted(truth.getCatIds()), [], np.zeros(2)
    for number, image in truth.imgs.items():
        pixels, ratio = _letterboxed(Path(coco, "val", image["file_name"]))
        actual, expected = (each.run(None, {"images": pixels})[0][0] for each in (runner, teacher))
        energies += np.square(expected).sum(), np.square(expected - actual).sum()
        found += [
            dict(image_id=number, category_id=classes[kind], bbox=(box / ratio).tolist(), score=float(confidence))
            for box, confidence, kind in zip(*_detections(torch.from_numpy(actual)), strict=True)
        ]
    evaluation = COCOeval(truth, truth.loadRes(found), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    record = {"score": 100 * float(evaluation.stats[0]), "bytes": Path(model).stat().st_size}
    return record | ({"sqnr_db": float(10 * np.log10(energies[0] / energies[1]))} if energies[1] else {})


def _letterboxed(path: Path) -> tuple[np.ndarray, float]:
    image = Image.open(path).convert("RGB")
    ratio = _SIDE / max(image.size)
    canvas = Image.new("RGB", (_SIDE, _SIDE), (_GREY,) * 3)
    canvas.paste(image.resize((int(image.width * ratio), int(image.height * ratio)), Image.Resampling.BILINEAR))
    return np.asarray(canvas, np.float32)[None, :, :, ::-1].transpose(0, 3, 1, 2).copy(), ratio


def _detections(output: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return boxes as left, top, width and height, with their confidences and classes."""
    cells = [(x, y, stride) for stride in _STRIDES for y in range(_SIDE // stride) for x in range(_SIDE // stride)]
    places, strides = torch.tensor(cells).split([2, 1], 1)
    sizes = output[:, 2:4].exp() * strides
    corners = (output[:, :2] + places) * strides - sizes / 2
    confidences, kinds = (output[:, 4:5] * output[:, 5:]).max(1)
    likely = (confidences > _MIN_CONFIDENCE).nonzero()[:, 0]
    boxes = torch.cat([corners, corners + sizes], 1)
    kept = likely[batched_nms(boxes[likely], confidences[likely], kinds[likely], _MAX_OVERLAP)]
    return torch.cat([corners, sizes], 1)[kept], confidences[kept], kinds[kept]
