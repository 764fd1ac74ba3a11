"""End-to-end training, as one unit."""

import torch

from quantmill.data import Samples
from quantmill.executor import TorchExecutor
from quantmill.settings import TrainSettings
from quantmill.stages.training.augmentation import holds_masks
from quantmill.stages.training.feed import Feed, batch_at, cached
from quantmill.stages.training.methods import delegates_for
from quantmill.stages.training.model_loss import ModelLoss, feed_of, with_training_labels
from quantmill.stages.training.schedule import epoch_steps
from quantmill.stages.training.unit import Unit
from quantmill.stages.training.validation import Merit, Validator


class WholeModel(Unit):
    title, loss_name = "end to end", "train_loss"

    def __init__(
        self, executor: TorchExecutor, fit: Samples, validator: Validator, settings: TrainSettings, seed: int
    ) -> None:
        plan = executor.plan
        super().__init__(executor, delegates_for(plan, plan.groups(), plan.ports(), settings), settings, seed)
        self.steps = epoch_steps(fit, settings) or self.steps
        self.fit, self._validator = cached(fit, settings.cache_mb << 20), validator
        self.augments = settings.augment and not holds_masks(batch_at(self.fit, seed, 0).inputs)
        self._loss = ModelLoss(executor, settings, seed, self.augments)

    def read(self, step: int) -> Feed:
        return feed_of(with_training_labels(self.fit, batch_at(self.fit, self.seed, step), self.settings))

    def loss(self, feed: Feed, step: int) -> torch.Tensor:
        return self._loss(feed, step)

    def measure(self) -> dict[str, float]:
        return self._validator.measure(self.executor)

    def merit(self, metrics: dict[str, float]) -> Merit:
        return self._validator.merit(metrics)
