"""The loss of end-to-end training: the user's own, or distillation on the outputs and the features after blocks."""

import math
from dataclasses import replace

import torch

from quantmill.data import Batch, Samples
from quantmill.executor import TorchExecutor
from quantmill.graph.analysis.compared_tensors import fitted_names
from quantmill.graph.analysis.selections import held_names, holding
from quantmill.graph.nodes import name_of
from quantmill.settings import TrainSettings
from quantmill.stages.blocks import find_blocks
from quantmill.stages.training.augmentation import augmented
from quantmill.stages.training.autocast import Autocast
from quantmill.stages.training.feed import Feed
from quantmill.stages.training.losses import WHOLE_BATCH, Shard, class_labels, mean_error, task_loss
from quantmill.stages.training.own_loss import OwnLoss, labels_of

_MAX_FEATURES = 12
_FEATURE_WEIGHT = 1.0


def with_training_labels(samples: Samples, batch: Batch, settings: TrainSettings) -> Batch:
    if settings.loss is not None:
        return batch
    return replace(batch, labels=class_labels(samples, batch) if settings.task_weight else None)


def feed_of(batch: Batch) -> Feed:
    return Feed.of(batch, labels_of(batch))


class ModelLoss:
    """Of a shard of the batch, it is that shard's term of the whole batch's loss."""

    def __init__(
        self, executor: TorchExecutor, settings: TrainSettings, seed: int, augments: bool, shard: Shard = WHOLE_BATCH
    ) -> None:
        plan, graph = executor.plan, executor.plan.model.ir
        self._settings, self._seed, self._augments, self._shard = settings, seed, augments, shard
        self._autocast, self._own = Autocast(executor, settings.bfloat16), None
        if settings.loss is not None:
            self._own, self._outputs = OwnLoss(settings.loss, executor.device), list(map(name_of, graph.graph.outputs))
            return
        self._outputs, self._held = fitted_names(graph), held_names(graph)
        clean = [block.outputs[0] for block in find_blocks(plan) if block.outputs]
        features = [name for name in clean if name not in self._outputs]
        self._features = features[:: -max(1, math.ceil(len(features) / _MAX_FEATURES))]

    def __call__(self, feed: Feed, step: int) -> torch.Tensor:
        if self._own is None:
            return self._distilled(feed, step)
        # No augmentation, which would move an image away from its boxes.
        teacher = self._autocast.teacher(feed.inputs, self._outputs) if self._own.takes_teacher else None
        loss = self._own(self._autocast.student(feed.inputs, self._outputs), feed.labels, teacher, feed.rows)
        return loss * feed.rows.count / self._shard.total(loss.new_full((), feed.rows.count))

    def _distilled(self, feed: Feed, step: int) -> torch.Tensor:
        """Outputs alone give too few numbers to learn from with a few hundred samples, so features count too."""
        shard, names = self._shard, self._outputs + self._features
        inputs = augmented(feed.inputs, self._seed, step, shard) if self._augments else feed.inputs
        teacher = self._autocast.teacher(inputs, names + self._held)
        student = self._autocast.student(holding(inputs, teacher, self._held), names)
        loss = mean_error(teacher, student, self._outputs, feed.visible, True, shard)
        if self._features:
            loss = loss + _FEATURE_WEIGHT * mean_error(teacher, student, self._features, feed.visible, False, shard)
        # Every shard must take part in a total, whether it has labels or not.
        if self._settings.task_weight and (feed.labels is not None or shard.count > 1):
            loss = loss + self._settings.task_weight * task_loss(teacher, student, self._outputs, feed.labels, shard)
        return loss
