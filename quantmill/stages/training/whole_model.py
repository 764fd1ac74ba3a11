"""End-to-end distillation from the float model, on its outputs and on the features after its blocks."""

import math

import torch

from quantmill.data import Samples
from quantmill.executor import TorchExecutor
from quantmill.graph.analysis.compared_tensors import fitted_names
from quantmill.graph.analysis.selections import held_names, holding
from quantmill.settings import TrainSettings
from quantmill.stages.blocks import find_blocks
from quantmill.stages.sqnr import Evaluator
from quantmill.stages.training.augmentation import augmented, holds_masks
from quantmill.stages.training.feed import Feed, batch_at, cached
from quantmill.stages.training.losses import class_labels, mean_error, task_loss
from quantmill.stages.training.methods import delegates_for
from quantmill.stages.training.unit import Unit

_MAX_FEATURES = 12
_FEATURE_WEIGHT = 1.0


class WholeModel(Unit):
    title, loss_name, score_name = "end to end", "train_loss", "held_out_sqnr_db"

    def __init__(
        self, executor: TorchExecutor, fit: Samples, evaluator: Evaluator, settings: TrainSettings, seed: int
    ) -> None:
        plan = executor.plan
        super().__init__(executor, delegates_for(plan, plan.groups(), plan.ports(), settings), settings, seed)
        self._fit, self._evaluator = cached(fit, settings.cache_mb << 20), evaluator
        self._augments = settings.augment and not holds_masks(batch_at(self._fit, seed, 0).inputs)
        self._outputs, self._held = fitted_names(plan.model.ir), held_names(plan.model.ir)
        clean = [block.outputs[0] for block in find_blocks(plan) if block.outputs]
        features = [name for name in clean if name not in self._outputs]
        self._features = features[:: -max(1, math.ceil(len(features) / _MAX_FEATURES))]

    def read(self, step: int) -> Feed:
        batch = batch_at(self._fit, self.seed, step)
        return Feed.of(batch, class_labels(self._fit, batch) if self.settings.task_weight else None)

    def loss(self, feed: Feed, step: int) -> torch.Tensor:
        """Outputs alone give too few numbers to learn from with a few hundred samples, so features count too."""
        inputs = augmented(feed.inputs, self.seed, step) if self._augments else feed.inputs
        names = self._outputs + self._features
        teacher = self.autocast.teacher(inputs, names + self._held)
        student = self.autocast.student(holding(inputs, teacher, self._held), names)
        loss = mean_error(teacher, student, self._outputs, feed.visible, masks=True)
        if self._features:
            loss = loss + _FEATURE_WEIGHT * mean_error(teacher, student, self._features, feed.visible, masks=False)
        if feed.labels is not None:
            loss = loss + self.settings.task_weight * task_loss(teacher, student, self._outputs, feed.labels)
        return loss

    def held_out_sqnr_db(self) -> float:
        return self._evaluator.sqnr_db(self.executor)
