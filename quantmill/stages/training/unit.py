"""The unit of training: a block, or the whole model."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from quantmill.executor import TorchExecutor, TorchQuantizeDelegate
from quantmill.executor.float32 import full_float32
from quantmill.numerics import sharded
from quantmill.quantization import Plan, TensorQuantizationConfig
from quantmill.settings import TrainSettings
from quantmill.stages.rng import forked_rng
from quantmill.stages.training.feed import Feed
from quantmill.stages.training.methods import Delegates
from quantmill.stages.training.optimizer import DelegateOptimizer
from quantmill.stages.training.qdrop import QDrop
from quantmill.stages.training.step import lowering_obstacle, whole_step
from quantmill.stages.training.validation import Merit


class Unit(ABC):
    title: str
    loss_name: str  # The name of its metric.

    def __init__(self, executor: TorchExecutor, delegates: Delegates, settings: TrainSettings, seed: int) -> None:
        assert settings.steps is not None
        self.executor, self.settings, self.seed, self.steps = executor, settings, seed, settings.steps
        self.by_config, self.has_user_code = delegates, settings.has_own_delegate()
        self.delegates = list(dict.fromkeys(delegates.values()))

    @abstractmethod
    def read(self, step: int) -> Feed:
        """Return a step's batch, on the host. It may be called from another thread."""

    @abstractmethod
    def targets(self, feed: Feed, step: int) -> Any:
        """Return the inputs and the teacher's results, as nested tensors on the device."""

    @abstractmethod
    def loss(self, targets: Any) -> torch.Tensor: ...

    @abstractmethod
    def measure(self) -> dict[str, float]:
        """Return metrics of the held-out samples."""

    @abstractmethod
    def merit(self, metrics: dict[str, float]) -> Merit: ...

    @contextmanager
    def installed(self) -> Iterator[DelegateOptimizer]:
        with installing(self.executor, self.by_config, self.settings) as optimizer:
            self.learn = whole_step(self.loss, optimizer, lowering_obstacle(self.executor.plan, self.has_user_code))
            yield optimizer
            del self.learn  # It may hold a CUDA graph's memory.

    def step(self, optimizer: DelegateOptimizer, feed: Feed, step: int, lr_factor: float) -> torch.Tensor:
        """Take one step, and return its loss without waiting for it."""
        targets = self.targets(feed, step)
        optimizer.advance(step / self.steps, lr_factor)
        return self.learn(targets)

    def validate(self) -> dict[str, float]:
        for delegate in self.delegates:
            delegate.settle()  # A lowered step changes tensors, and no config.
        with _evaluating(self.delegates), torch.no_grad(), full_float32():
            return self.measure()

    def conclude(self, keep: bool) -> None:
        """Leave in the plan what was learned, or else what it began with."""
        for delegate in self.delegates:
            if keep:
                delegate.finalize()
            else:
                delegate.withdraw()
        move_plan(self.executor.plan, "cpu")


@contextmanager
def installing(
    executor: TorchExecutor, delegates: Delegates, settings: TrainSettings, shards: int = 1
) -> Iterator[DelegateOptimizer]:
    """Register the delegates, and move all that a step reads to the device."""
    plan, device, distinct = executor.plan, executor.device, list(dict.fromkeys(delegates.values()))
    for delegate in distinct:
        delegate.to(device).train().settle()
    by_config = dict(delegates)
    for _, value, config in plan.ports():
        if config in by_config and not value.is_initializer():
            if settings.drop:
                by_config[config] = QDrop(by_config[config], settings.drop)
            if shards > 1:
                by_config[config] = _OnShard(by_config[config], shards)
    move_plan(plan, device)
    with executor.delegating(by_config), torch.enable_grad(), forked_rng(device):
        yield DelegateOptimizer(distinct, settings)


class _OnShard(TorchQuantizeDelegate):
    def __init__(self, inner: TorchQuantizeDelegate, shards: int) -> None:
        super().__init__()
        self._inner, self._shards = inner, shards

    def forward(self, tensor: torch.Tensor, config: TensorQuantizationConfig) -> torch.Tensor:
        with sharded(self._shards):
            return self._inner(tensor, config)


def move_plan(plan: Plan, device: torch.device | str) -> None:
    for root in plan.groups():
        if root.scale is not None:
            root.activate(*(part.to(device) for part in root.encoding()))
    plan.tuned.update({name: tensor.to(device) for name, tensor in plan.tuned.items()})


@contextmanager
def _evaluating(delegates: list[TorchQuantizeDelegate]) -> Iterator[None]:
    modules = torch.nn.ModuleList(delegates).eval()
    try:
        yield
    finally:
        modules.train()
