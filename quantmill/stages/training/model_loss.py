"""The loss of end-to-end training: the user's own, or distillation on the outputs and the features after blocks."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from quantmill.data import Batch, Samples
from quantmill.executor import TorchExecutor
from quantmill.executor.replay import Replay
from quantmill.graph.analysis.compared_tensors import fitted_names
from quantmill.graph.analysis.selections import held_names, holding
from quantmill.graph.nodes import name_of
from quantmill.settings import TrainSettings
from quantmill.stages.blocks import find_blocks
from quantmill.stages.training.augmentation import draw_warps, warped
from quantmill.stages.training.autocast import Autocast
from quantmill.stages.training.feed import Feed
from quantmill.stages.training.losses import (
    WHOLE_BATCH,
    Reference,
    Shard,
    class_labels,
    cross_entropies,
    excess_cross_entropy,
)
from quantmill.stages.training.own_loss import OwnLoss, labels_of
from quantmill.stages.training.schedule import is_under_4_bits
from quantmill.stages.training.step import lowering_obstacle

_MAX_FEATURES = 12
_FEATURE_WEIGHT = 1.0


def with_training_labels(samples: Samples, batch: Batch, settings: TrainSettings) -> Batch:
    if settings.loss is not None:
        return batch
    return replace(batch, labels=class_labels(samples, batch) if settings.task_weight else None)


def feed_of(batch: Batch) -> Feed:
    return Feed.of(batch, labels_of(batch))


class Targets(NamedTuple):
    """All of a step that does not depend on the student."""

    inputs: dict[str, Any]
    labels: Any
    reference: Reference
    task_losses: dict[str, torch.Tensor]  # The teacher's.
    weights: Any = None  # Of each squared error.
    task_weight: Any = None


class Distillation:
    """Outputs alone give too few numbers to learn from with a few hundred samples, so features count too."""

    is_pure = True

    def __init__(
        self, executor: TorchExecutor, settings: TrainSettings, seed: int, augments: bool, shard: Shard
    ) -> None:
        plan, graph = executor.plan, executor.plan.model.ir
        self._task_weight, self._seed, self._augments, self._shard = settings.task_weight, seed, augments, shard
        self._autocast = Autocast(executor, settings.bfloat16)
        self._is_strong = is_under_4_bits(plan)  # Such training overfits. At 4 bits, strong augmentation does harm.
        self._outputs, self._held = fitted_names(graph), held_names(graph)
        clean = [block.outputs[0] for block in find_blocks(plan) if block.outputs]
        features = [name for name in clean if name not in self._outputs]
        features = features[:: -max(1, math.ceil(len(features) / _MAX_FEATURES))]
        self._names = self._outputs + features
        shares = [1 / len(self._outputs) for _ in self._outputs] + [_FEATURE_WEIGHT / len(features) for _ in features]
        self._shares = torch.tensor(shares).to(executor.device)
        self._teach = Replay(self._taught, obstacle=lowering_obstacle(plan))

    def targets(self, feed: Feed, step: int) -> Targets:
        warps = draw_warps(feed.inputs, self._seed, step, self._shard, self._is_strong) if self._augments else None
        targets: Targets = self._teach(feed.inputs, feed.labels, feed.visible, warps)
        targets = targets._replace(weights=self._shares * targets.reference.weights(self._shard))
        # Every shard must take part in a total, whether it has labels or not.
        if self._task_weight and (targets.task_losses or self._shard.count > 1):
            size = sum((each.sum() + len(each) for each in targets.task_losses.values()), self._shares.new_zeros(()))
            targets = targets._replace(task_weight=self._task_weight / self._shard.total(size))
        return targets

    def _taught(self, inputs: dict[str, Any], labels: Any, visible: Any, warps: Any) -> Targets:
        inputs = warped(inputs, warps)
        teacher = self._autocast.teacher(inputs, self._names + self._held)
        reference = Reference.of(teacher, self._names, visible, self._outputs)
        task_losses = cross_entropies(teacher, self._outputs, labels)
        return Targets(holding(inputs, teacher, self._held), labels, reference, task_losses)

    def __call__(self, targets: Targets) -> torch.Tensor:
        student = self._autocast.student(targets.inputs, self._names)
        loss = targets.reference.squared_errors(student) @ targets.weights
        if targets.task_losses and targets.task_weight is not None:
            loss = loss + targets.task_weight * excess_cross_entropy(targets.task_losses, student, targets.labels)
        return loss


class Supervision:
    """`train.loss`. It has no augmentation, which would move an image away from its boxes."""

    def __init__(self, executor: TorchExecutor, settings: TrainSettings, shard: Shard) -> None:
        self._own, self._shard = OwnLoss(settings.loss, executor.device), shard
        self._autocast, self._device = Autocast(executor, settings.bfloat16), executor.device
        self._outputs = list(map(name_of, executor.plan.model.ir.graph.outputs))
        self.is_pure = self._own.is_from_torch

    def targets(self, feed: Feed, step: int) -> tuple[Any, ...]:
        teacher = self._autocast.teacher(feed.inputs, self._outputs) if self._own.takes_teacher else None
        share = feed.rows.count / self._shard.total(torch.full((), float(feed.rows.count), device=self._device))
        return feed.inputs, feed.labels, teacher, share, feed.rows.count, feed.rows.padding

    def __call__(self, targets: tuple[Any, ...]) -> torch.Tensor:
        inputs, labels, teacher, share, count, padding = targets
        student = self._autocast.student(inputs, self._outputs)
        return share * self._own(student, labels, teacher, Batch({}, None, count, padding))


def model_loss(
    executor: TorchExecutor, settings: TrainSettings, seed: int, augments: bool, shard: Shard = WHOLE_BATCH
) -> Any:
    """Of a shard of the batch, it is that shard's term of the whole batch's loss."""
    if settings.loss is None:
        return Distillation(executor, settings, seed, augments, shard)
    return Supervision(executor, settings, shard)
