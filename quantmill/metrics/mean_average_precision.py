"""COCO's mean average precision (mAP), over overlaps from 0.5 to 0.95. pycocotools matches the boxes."""

import contextlib
import io
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from quantmill.data.io.boxes import Boxes
from quantmill.data.readers.images import ImageSource
from quantmill.data.samples import Batch, Samples
from quantmill.graph.interface import Interface
from quantmill.metrics.scorer import USUAL_CAUSE, NotApplicable
from quantmill.metrics.task import NO_ANSWER, Tally, TaskScorer, require_package
from quantmill.settings.data import BOX_FORMATS, METRICS, EvalSettings
from quantmill.usage.detection import Decoder, find_decoder, overlaps

_CONFIDENT = 0.25  # From this score up, a box of the float model stands in for a label.
_COCO_IDS = [number for number in range(1, 91) if number not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
_MAX_OF_A_CLASS = 100  # COCO's limit in a photo.
_RECALLS = np.linspace(0, 1, 101)
_CHANCE, _MIN_LABELS = 3.0, 20
_PREPROCESSING = (
    "YOLO from v5 on takes data.resize=letterbox data.mean=0, and YOLOX data.resize=letterbox_top_left "
    "data.pixel_max=255 data.channel_order=bgr"
)


@METRICS.register("map", auto=-4)
class MeanAveragePrecision(TaskScorer):
    name, kind, tolerance = "mAP", "boxes", 15.0

    def __init__(self, samples: Samples, photos: ImageSource, decoder: Decoder) -> None:
        super().__init__(samples)
        self._photos, self._decoder = photos, decoder

    @classmethod
    def for_task(cls, samples: Samples, interface: Interface, evaluation: EvalSettings) -> Self:
        if not isinstance(photos := samples.source, ImageSource) or samples.probe is None:
            raise NotApplicable("it needs a folder of photos")
        outputs = {spec.name: samples.probe[spec.name] for spec in interface.outputs}
        pixels, architecture = samples.probe[photos.input_name], photos.config.get("architecture", "")
        count = len(pixels) if pixels.ndim == 4 else 1
        if (decoder := find_decoder(outputs, photos.size_of(pixels), count, evaluation.boxes, architecture)) is None:
            shapes = ", ".join(f"{name} {list(getattr(array, 'shape', ()))}" for name, array in outputs.items())
            named = "a known detector's" if evaluation.boxes == "auto" else f"those of eval.boxes={evaluation.boxes}"
            raise NotApplicable(f"the outputs ({shapes}) are not {named}; eval.boxes takes {', '.join(BOX_FORMATS)}")
        require_package("pycocotools")
        return cls(samples, photos, decoder)

    def answer(self, outputs: Mapping[str, np.ndarray], batch: Batch) -> Iterator[Boxes]:
        size = self._photos.size_of(batch.inputs[self._photos.input_name])
        for index, boxes in zip(batch.indices, self._decoder.decode(outputs, size, batch.count), strict=True):
            yield boxes._replace(corners=self._photos.placement(index).to_photo(boxes.corners))

    def against_labels(self, pairs: Mapping[int, tuple[Boxes, Boxes]]) -> Tally:
        numbering = self._numbering()
        found = [boxes._replace(classes=_renumbered(boxes.classes, numbering)) for boxes, _ in pairs.values()]
        return _tally(found, [truth for _, truth in pairs.values()], by_class=True)

    def agreement(self, reference: Self) -> Tally:
        """Over all classes together, since on few photos a rare class would weigh as much as any."""
        truths = [_confident(boxes) for boxes in reference.answers.values()]
        return _tally([self.answers[index] for index in reference.answers], truths, by_class=False)

    def changes(self, reference: Self) -> Iterator[dict[str, Any]]:
        names = reference._class_names()
        for index, boxes in self.answers.items():
            before, after = _confident(reference.answers[index]), _confident(boxes)
            lost, gained = _unmatched(before, after), _unmatched(after, before)
            if lost.any() or gained.any():
                change = float(before.scores @ lost + after.scores @ gained)
                sides = {"before": _drawn(before, lost, names), "after": _drawn(after, gained, names)}
                yield {"index": index, "change": change, **sides}

    def chance_warning(self) -> str | None:
        labels = sum(len(truth.scores) for at in self.answers if (truth := self.truth(at)) is not None)
        if labels >= _MIN_LABELS and (score := self.tally.value) < _CHANCE:
            return (
                f"The float model's mAP is {score:.1f}, near chance, with its outputs read as {self._decoder.format} "
                f"(eval.boxes). {USUAL_CAUSE}: {_PREPROCESSING}."
            )
        if len(self.answers) > 4 and not any((boxes.scores >= _CONFIDENT).any() for boxes in self.answers.values()):
            return f"{NO_ANSWER}: no box has a score of {_CONFIDENT}. {USUAL_CAUSE}: {_PREPROCESSING}."
        return None

    def _numbering(self) -> dict[int, int]:
        """Return the label's category for each of the model's classes: by name, or else the order that fits best."""
        assert self.source.annotations is not None
        labelled = self.source.annotations.by_index.values()
        categories, count = self.source.annotations.categories, self._decoder.classes
        ids = sorted({*categories, *(number for boxes in labelled for number in boxes.classes.tolist())})
        by_name = {name.casefold(): number for number, name in categories.items()}
        own = {int(at): by_name.get(str(name).casefold()) for at, name in self.source.config.get("classes", {}).items()}
        if 2 * len(named := {at: number for at, number in own.items() if number is not None}) > len(ids):
            return named
        orders = [dict(enumerate(ids)), {number: number for number in ids}, {number - 1: number for number in ids}]
        orders += [dict(enumerate(_COCO_IDS))] * (count in (len(_COCO_IDS), None))
        orders += [{number: at for at, number in enumerate(_COCO_IDS)}] * (count in (_COCO_IDS[-1] + 1, None))

        def hits(order: dict[int, int]) -> int:
            pairs = ((_confident(boxes), self.truth(at)) for at, boxes in self.answers.items())
            return sum(np.isin(_renumbered(own.classes, order), its.classes).sum() for own, its in pairs if its)

        return orders[0] if count == len(ids) else max(orders, key=hits)

    def _class_names(self) -> dict[int, str]:
        if own := self.source.config.get("classes"):
            return {int(number): str(name) for number, name in own.items()}
        categories = self.source.annotations.categories if self.is_labelled and self.source.annotations else {}
        return (
            {at: categories[number] for at, number in self._numbering().items() if number in categories}
            if categories
            else {}
        )


def _confident(boxes: Boxes) -> Boxes:
    return boxes.where(boxes.scores >= _CONFIDENT)


def _renumbered(classes: np.ndarray, numbering: Mapping[int, int]) -> np.ndarray:
    return np.array([numbering.get(number, -1) for number in classes.tolist()], np.int64)


def _unmatched(boxes: Boxes, others: Boxes) -> np.ndarray:
    is_same = (overlaps(boxes.corners, others.corners) >= 0.5) & (boxes.classes[:, None] == others.classes)
    return np.asarray(~is_same.any(1))


def _drawn(boxes: Boxes, differs: np.ndarray, names: Mapping[int, str]) -> list[dict[str, Any]]:
    rows = zip(
        boxes.corners.round(1).tolist(), boxes.classes.tolist(), boxes.scores.tolist(), differs.tolist(), strict=True
    )
    return [
        {"corners": corners, "name": names.get(kind, f"class {kind}"), "score": score, "differs": flag}
        for corners, kind, score, flag in rows
    ]


def _tally(found: Sequence[Boxes], truths: Sequence[Boxes], by_class: bool) -> Tally:
    groups = defaultdict(list)
    for match in _matches(found, truths):
        groups[match["category_id"] if by_class else 0].append(match)
    curves = [curve for matches in groups.values() if (curve := _Curve(matches)).labels.any()]
    return Tally(len(truths) if curves else 0, partial(_mean_over_classes, curves))


def _mean_over_classes(curves: Sequence["_Curve"], times: np.ndarray) -> np.ndarray:
    if not curves:
        return np.zeros(len(times))
    precisions, is_drawn = np.array([curve.average_precision(times) for curve in curves]).transpose(1, 0, 2)
    return np.asarray(100 * precisions.sum(0) / np.maximum(is_drawn.sum(0), 1))


def _matches(found: Sequence[Boxes], truths: Sequence[Boxes]) -> list[dict[str, Any]]:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    def dataset(photos: Sequence[Boxes], is_truth: bool) -> Any:
        items: list[dict[str, Any]] = []
        for photo, boxes in enumerate(photos):
            for (left, top, right, bottom), kind, score in zip(*(part.tolist() for part in boxes), strict=True):
                box = {"bbox": [left, top, right - left, bottom - top], "area": abs((right - left) * (bottom - top))}
                ids = {"id": len(items) + 1, "image_id": photo, "category_id": kind}
                items.append({**ids, **box, "score": score, "iscrowd": int(is_truth and not score)})
        coco = COCO()
        coco.dataset = {
            "images": [{"id": at} for at in range(len(photos))],
            "categories": classes,
            "annotations": items,
        }
        coco.createIndex()
        return coco

    classes = [{"id": kind} for kind in sorted({kind for boxes in truths for kind in boxes.classes.tolist()})]
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(dataset(truths, True), dataset(found, False), "bbox")
        evaluation.params.areaRng, evaluation.params.maxDets = [[0, np.inf]], [_MAX_OF_A_CLASS]
        evaluation.evaluate()
    return list(filter(None, evaluation.evalImgs))


class _Curve:
    """Precision against recall as COCOeval.accumulate has it, but with a weight for each photo."""

    def __init__(self, matches: Sequence[Mapping[str, Any]]) -> None:
        order = np.argsort(-np.concatenate([match["dtScores"] for match in matches]), kind="stable")
        self._photos = np.array([match["image_id"] for match in matches])
        self.labels = np.array([np.count_nonzero(np.equal(match["gtIgnore"], 0)) for match in matches])
        self._owners = self._photos.repeat([len(match["dtScores"]) for match in matches])[order]
        self._hits, self._ignored = (
            np.concatenate([match[key] for match in matches], axis=1)[:, order] > 0 for key in ("dtMatches", "dtIgnore")
        )

    def average_precision(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Also return whether each row of `times` draws a label at all."""
        labels, total = times[:, self._photos] @ self.labels, np.zeros(len(times))
        for hits, ignored in zip(self._hits, self._ignored, strict=True):
            weights, hits = times[:, self._owners[~ignored]], hits[~ignored]
            right = weights[:, hits].cumsum(1)
            precision = right / np.maximum(weights.cumsum(1)[:, hits], 1)
            best_from_here = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
            passed = np.searchsorted(_RECALLS, right / np.maximum(labels, 1)[:, None], side="right")
            total += (best_from_here * np.diff(passed, axis=1, prepend=0)).sum(1)
        return total / len(_RECALLS) / len(self._hits), labels > 0
