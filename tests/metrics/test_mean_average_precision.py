import contextlib
import io

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from quantmill.data.io.boxes import Boxes
from quantmill.metrics.mean_average_precision import _tally


def by_pycocotools(found, truths):
    def rows(photos):
        for image, boxes in enumerate(photos):
            for corners, kind, score in zip(*boxes, strict=True):
                box = [*corners[:2], *(corners[2:] - corners[:2])]
                yield dict(
                    image_id=image,
                    category_id=int(kind),
                    bbox=box,
                    area=box[2] * box[3],
                    score=score,
                    iscrowd=not score,
                )

    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO()
        coco.dataset = {
            "info": {},
            "images": [{"id": at} for at in range(len(truths))],
            "categories": [{"id": at} for at in range(4)],
        }
        coco.dataset["annotations"] = [row | {"id": at + 1} for at, row in enumerate(rows(truths))]
        coco.createIndex()
        evaluation = COCOeval(coco, coco.loadRes(list(rows(found))), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return 100 * evaluation.stats[0]


@pytest.mark.parametrize("seed", range(4))
def test_the_score_and_each_bootstrap_draw_are_those_of_pycocotools(seed):
    chance, truths, found = np.random.default_rng(seed), [], []
    for count in chance.integers(0, 7, 12):
        starts = chance.uniform(0, 80, (count, 2))
        corners = np.hstack([starts, starts + chance.uniform(20, 60, (count, 2))])
        truths.append(Boxes(corners, chance.integers(0, 3, count), (chance.random(count) > 0.15) * 1.0))
        drawn = chance.integers(0, count, 2 * count) if count else np.zeros(0, int)
        kinds = np.where(chance.random(len(drawn)) < 0.2, chance.integers(0, 4, len(drawn)), truths[-1].classes[drawn])
        found.append(Boxes(corners[drawn] + chance.normal(0, 3, (len(drawn), 4)), kinds, chance.random(len(drawn))))
    tally, drawn = _tally(found, truths, by_class=True), chance.integers(0, 12, 12)
    assert 5 < tally.value == pytest.approx(by_pycocotools(found, truths))
    expected = by_pycocotools([found[at] for at in drawn], [truths[at] for at in drawn])
    assert tally.resampled(np.bincount(drawn, minlength=12)[None] * 1.0)[0] == pytest.approx(expected)
