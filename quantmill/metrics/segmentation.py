"""The mean intersection over union (mIoU) of a semantic segmentation, in the pixels of the model's input."""

import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

from quantmill.data.readers.images import ImageSource, Placement, open_image
from quantmill.data.samples import Batch, Samples
from quantmill.errors import InputError
from quantmill.graph.interface import Interface
from quantmill.metrics.scorer import USUAL_CAUSE, NotApplicable
from quantmill.metrics.task import Tally, TaskScorer
from quantmill.settings.data import METRICS, EvalSettings

_IGNORED, _OUTSIDE = 255, -1
_CHANCE = 5.0


@METRICS.register("miou", auto=0)
class MeanIou(TaskScorer):
    name, kind, tolerance = "mIoU", "masks", 10.0

    def __init__(self, samples: Samples, photos: ImageSource, output: str, probe: np.ndarray) -> None:
        super().__init__(samples)
        self._photos, self._output = photos, output
        self._is_last = probe.ndim == 4 and photos.is_channels_last
        channels = probe.shape[3 if self._is_last else 1] if probe.ndim == 4 else 1
        self._is_binary = probe.dtype.kind == "f" and channels <= 2
        self._threshold = 0.5 if probe.min() >= 0 and probe.max() <= 1 else 0.0  # For a lone probability, or logit.

    @classmethod
    def for_task(cls, samples: Samples, interface: Interface, evaluation: EvalSettings) -> Self:
        if not isinstance(photos := samples.source, ImageSource) or samples.probe is None:
            raise NotApplicable("it needs a folder of photos")
        # By its shape alone, the output could be an image or a map of features.
        has_masks = photos.annotations is not None and photos.annotations.kind == cls.kind
        if evaluation.score == "auto" and not has_masks and "Semantic" not in photos.config.get("architecture", ""):
            raise NotApplicable("nothing says that the model segments")
        for spec in interface.outputs:
            probe = samples.probe[spec.name]
            if isinstance(probe, np.ndarray) and probe.ndim in (3, 4) and sum(side > 4 for side in probe.shape[1:]) > 1:
                return cls(samples, photos, spec.name, probe)
        raise NotApplicable("no output has a class, or a score for each class, at each pixel")

    def answer(self, outputs: Mapping[str, np.ndarray], batch: Batch) -> Iterator[bytes]:
        """Compressed, as all the masks are kept."""
        from PIL import Image

        for index, scores in zip(batch.indices, batch.trim(outputs[self._output]), strict=True):
            place = self._photos.placement(index)
            planes = scores[None] if scores.ndim == 2 else scores.transpose(2, 0, 1) if self._is_last else scores
            method = Image.Resampling.BILINEAR if planes.dtype.kind == "f" else Image.Resampling.NEAREST
            full = np.array([Image.fromarray(plane.astype(np.float32)).resize(place.input, method) for plane in planes])
            classes = full.argmax(0) if len(full) > 1 else full[0] > self._threshold if self._is_binary else full[0]
            inside = _placed(np.zeros((1, 1)), place) != _OUTSIDE
            yield zlib.compress(classes[inside].astype(np.int16).tobytes(), 1)

    def against_labels(self, pairs: Mapping[int, tuple[bytes, Path]]) -> Tally:
        return _tally((_unpacked(answer), self._mask(file, index)) for index, (answer, file) in pairs.items())

    def agreement(self, reference: Self) -> Tally:
        """Weighted by area, since a class of a few stray pixels would otherwise weigh as much as any."""
        pairs = ((_unpacked(self.answers[at]), _unpacked(mask)) for at, mask in reference.answers.items())
        return _tally(pairs, by_area=not self._is_binary)

    def changes(self, reference: Self) -> Iterator[dict[str, Any]]:
        for index, mask in self.answers.items():
            if mask != reference.answers[index]:
                share = (_unpacked(mask) != _unpacked(reference.answers[index])).mean()
                yield {"index": index, "change": 100 * float(share)}

    def chance_warning(self) -> str | None:
        if self.units > 4 and (score := self.tally.value) < _CHANCE:
            return (
                f"The float model's mIoU is {score:.1f}, near chance. {USUAL_CAUSE}; masks that number the classes "
                "differently are the next."
            )
        return None

    def _mask(self, file: Path, index: int) -> np.ndarray:
        with open_image(file) as image:
            values = np.array(image)
        if values.ndim == 3 and (values[..., :3] != values[..., :1]).any() and values.shape[2] > 2:
            raise InputError(f"The mask {file} is in colour. Save each pixel's class number, as a grey or palette PNG.")
        values = (values[..., 0] if values.ndim == 3 else values).astype(np.int32)
        if self._is_binary and not ((values == 1).any() and (values == _IGNORED).any()):
            classes = ((values == 1) | (values > _IGNORED // 2) if values.max() > 1 else values).astype(np.int32)
        else:
            classes = np.where(values == _IGNORED, -2, values)
            if "reduces_labels" in self.source.config:  # 0 is unlabelled, and the classes count from 1.
                classes = np.where(classes > 0, classes - 1, -2)
        placed = _placed(classes, self._photos.placement(index))
        return np.asarray(placed[placed != _OUTSIDE])


def _placed(classes: np.ndarray, place: Placement) -> np.ndarray:
    from PIL import Image

    mask, canvas = Image.fromarray(classes.astype(np.int32)), Image.new("I", place.input, _OUTSIDE)
    canvas.paste(mask.resize(place.resized, Image.Resampling.NEAREST), place.corner)
    return np.asarray(canvas)


def _unpacked(mask: bytes) -> np.ndarray:
    return np.frombuffer(zlib.decompress(mask), np.int16)


def _tally(pairs: Iterable[tuple[np.ndarray, np.ndarray]], by_area: bool = False) -> Tally:
    """A label under 0 marks a pixel that does not count."""
    rows = []
    for found, truth in pairs:
        found, truth = found[truth >= 0].clip(0), truth[truth >= 0]
        rows.append([np.bincount(classes) for classes in (truth[found == truth], found, truth)])
    width = max((len(counts) for row in rows for counts in row), default=0)
    shared, given, true = np.array([[np.pad(each, (0, width - len(each))) for each in row] for row in rows]).swapaxes(
        0, 1
    )

    def resampled(times: np.ndarray) -> np.ndarray:
        union = times @ (given + true - shared)
        weights = times @ true if by_area else union > 0
        return np.asarray(100 * (weights * (times @ shared) / union.clip(1)).sum(1) / weights.sum(1).clip(1))

    return Tally(len(rows), resampled)
