"""End-to-end training, as one unit."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from quantmill.data import Batch, Samples
from quantmill.executor import TorchExecutor
from quantmill.settings import TrainSettings
from quantmill.stages.training.augmentation import draw_warps, holds_masks
from quantmill.stages.training.feed import Feed, batch_at, cached, drawn, drawn_from_fixed
from quantmill.stages.training.methods import delegates_for
from quantmill.stages.training.model_loss import feed_of, model_loss, with_training_labels
from quantmill.stages.training.schedule import epoch_steps, steps_for
from quantmill.stages.training.step import has_random_ops
from quantmill.stages.training.unit import Unit
from quantmill.stages.training.validation import Merit, Validator


class WholeModel(Unit):
    title, loss_name = "end to end", "train_loss"

    def __init__(
        self, executor: TorchExecutor, fit: Samples, validator: Validator, settings: TrainSettings, seed: int
    ) -> None:
        plan = executor.plan
        steps = epoch_steps(fit, settings) or steps_for(plan, settings, fit)
        settings = replace(settings, steps=steps, epochs=None)
        super().__init__(executor, delegates_for(plan, plan.groups(), plan.ports(), settings), settings, seed)
        self.fit, self._validator = cached(fit, settings.cache_mb << 20), validator
        inputs = batch_at(self.fit, seed, 0).inputs
        has_images = draw_warps(Feed.of(Batch(inputs, None, 0)).inputs, seed, 0) is not None
        self.augments = settings.augment and settings.loss is None and has_images and not holds_masks(inputs)
        self._loss = model_loss(executor, settings, seed, self.augments)
        self.has_user_code |= not self._loss.is_pure
        # Only the teacher's results on a batch that will come again are worth keeping.
        repeats = steps * fit.batch_size * settings.processes > len(fit) and not (self.augments or has_random_ops(plan))
        self._caches = repeats and settings.loss is None
        self._cache: dict[int, Any] = {}
        self._room = settings.cache_mb << 20

    def draw(self, size: int, step: int) -> tuple[int | None, np.ndarray]:
        """Return a step's positions, with the batch's number if it will come again."""
        drawing = len(self.fit), min(size, len(self.fit)), self.seed, step
        return drawn_from_fixed(*drawing) if self._caches else (None, drawn(*drawing))

    def read(self, step: int) -> Feed:
        number, positions = self.draw(self.fit.batch_size, step)
        batch = next(self.fit.take(positions).batches())
        return replace(feed_of(with_training_labels(self.fit, batch, self.settings)), number=number)

    def targets(self, feed: Feed, step: int) -> Any:
        if feed.number is not None and feed.number in self._cache:
            return self._cache[feed.number]
        targets = self._loss.targets(feed.on(self.executor.device), step)
        self._room -= sum(getattr(leaf, "nbytes", 0) for leaf in tree_leaves(targets))
        if feed.number is not None and self._room >= 0:
            self._cache[feed.number] = targets
        return targets

    def loss(self, targets: Any) -> torch.Tensor:
        return self._loss(targets)

    def measure(self) -> dict[str, float]:
        return self._validator.measure(self.executor)

    def merit(self, metrics: dict[str, float]) -> Merit:
        return self._validator.merit(metrics)
