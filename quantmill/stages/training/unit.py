"""The unit of training: a block, or the whole model."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from quantmill.executor import TorchExecutor, TorchQuantizeDelegate
from quantmill.executor.float32 import full_float32
from quantmill.numerics import recomputing_in_backward
from quantmill.quantization import Plan
from quantmill.settings import TrainSettings
from quantmill.stages.rng import forked_rng
from quantmill.stages.training.autocast import Autocast, has_bfloat16
from quantmill.stages.training.feed import Feed
from quantmill.stages.training.methods import Delegates
from quantmill.stages.training.optimizer import DelegateOptimizer
from quantmill.stages.training.qdrop import QDrop
from quantmill.stages.training.schedule import steps_for


class Unit(ABC):
    title: str
    loss_name: str  # The names of its metrics.
    score_name: str

    def __init__(self, executor: TorchExecutor, delegates: Delegates, settings: TrainSettings, seed: int) -> None:
        self.executor, self.settings, self.seed = executor, settings, seed
        self.autocast = Autocast(executor, settings.bfloat16 and has_bfloat16(executor.device))
        self.steps = steps_for(executor.plan, settings)
        self._by_config = delegates
        self.delegates = list(dict.fromkeys(delegates.values()))

    @abstractmethod
    def read(self, step: int) -> Feed:
        """Return a step's batch, on the host. It may be called from another thread."""

    @abstractmethod
    def loss(self, feed: Feed, step: int) -> torch.Tensor: ...

    @abstractmethod
    def held_out_sqnr_db(self) -> float: ...

    @contextmanager
    def installed(self) -> Iterator[DelegateOptimizer]:
        """Register the delegates, and move all that a step reads to the device."""
        plan, device = self.executor.plan, self.executor.device
        for delegate in self.delegates:
            delegate.to(device).train().settle()
        by_config: dict = dict(self._by_config)
        for _, value, config in plan.ports() if self.settings.drop else ():
            if config in by_config and not value.is_initializer():
                by_config[config] = QDrop(by_config[config], self.settings.drop)
        move_plan(plan, device)
        with self.executor.delegating(by_config), torch.enable_grad(), forked_rng(device):
            yield DelegateOptimizer(self.delegates, self.settings)

    def step(self, optimizer: DelegateOptimizer, feed: Feed, step: int, lr_factor: float) -> torch.Tensor:
        """Take one step, and return its loss without waiting for it."""
        for delegate in self.delegates:
            delegate.advance(step / self.steps)
        with recomputing_in_backward():
            loss = self.loss(feed.on(self.executor.device), step)
        optimizer.step(loss, lr_factor)
        return loss.detach()

    def validate(self) -> float:
        with _evaluating(self.delegates), torch.no_grad(), full_float32():
            return self.held_out_sqnr_db()

    def conclude(self, keep: bool) -> None:
        """Leave in the plan what was learned, or else what it began with."""
        for delegate in self.delegates:
            if keep:
                delegate.finalize()
            else:
                delegate.withdraw()
        move_plan(self.executor.plan, "cpu")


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
