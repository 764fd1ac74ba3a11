"""Rank 0's unit of end-to-end training: it reads the whole batch, shares it out, and takes the optimizer's step."""

import json
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from quantmill.data import Batch, Samples
from quantmill.errors import InputError, LostRankError
from quantmill.executor import TorchExecutor
from quantmill.settings import TrainSettings
from quantmill.stages.training.feed import Feed
from quantmill.stages.training.model_loss import feed_of, model_loss, with_training_labels
from quantmill.stages.training.optimizer import DelegateOptimizer
from quantmill.stages.training.parallel.group import Group
from quantmill.stages.training.parallel.launch import launched
from quantmill.stages.training.parallel.replica import packed, summed_gradients
from quantmill.stages.training.step import gradient_step, lowering_obstacle
from quantmill.stages.training.unit import installing
from quantmill.stages.training.validation import Validator
from quantmill.stages.training.whole_model import WholeModel


class DataParallel(WholeModel):
    def __init__(
        self, executor: TorchExecutor, fit: Samples, validator: Validator, settings: TrainSettings, seed: int
    ) -> None:
        self._start = executor.plan.copy()  # From which each rank makes the same delegates.
        shards = fit.with_batch_size(max(1, fit.batch_size // settings.processes))
        super().__init__(executor, shards, validator, settings, seed)

    def read(self, step: int) -> Feed:
        size = self.fit.batch_size * self.settings.processes
        positions = np.resize(self.draw(size, step)[1], size)
        own, *others = self._readers.map(self._batch, np.split(positions, self.settings.processes))
        return replace(feed_of(own), others=tuple(packed(batch, step) for batch in others))

    def _batch(self, positions: np.ndarray) -> Batch:
        return with_training_labels(self.fit, next(self.fit.take(positions).batches()), self.settings)

    @contextmanager
    def installed(self) -> Iterator[DelegateOptimizer]:
        with ExitStack() as stack:
            # On the CPU the cores are the ranks', and a user's data set may not be thread-safe.
            threads = 1 if self.executor.device.type == "cpu" else self.settings.processes
            self._readers = stack.enter_context(ThreadPoolExecutor(threads))
            self._group, store = stack.enter_context(launched(self.settings.processes, self.executor.device))
            stack.enter_context(_reporting_errors(store))
            self._send_job(self._group)
            self._loss = model_loss(self.executor, self.settings, self.seed, self.augments, self._group.shard)
            optimizer = stack.enter_context(installing(self.executor, self.by_config, self.settings, self._group.size))
            obstacle = lowering_obstacle(self.executor.plan, self.has_user_code)
            self._differentiate = gradient_step(self.loss, optimizer, obstacle)
            yield optimizer
            for rank in range(1, self._group.size):
                self._group.send(b"", rank)

    def step(self, optimizer: DelegateOptimizer, feed: Feed, step: int, lr_factor: float) -> torch.Tensor:
        for rank, content in enumerate(feed.others, start=1):
            self._group.send(content, rank)
        targets, progress = self.targets(feed, step), step / self.steps
        loss, gradients = summed_gradients(self._group, optimizer, self._differentiate, targets, progress, lr_factor)
        optimizer.apply(gradients)
        return loss

    def _send_job(self, group: Group) -> None:
        with tempfile.TemporaryDirectory(prefix="quantmill-") as name:
            self._start.model.save(folder := Path(name))
            self._start.save(folder)
            files = sorted(folder.iterdir())
            job = dict(settings=asdict(self.settings), seed=self.seed, augments=self.augments)
            for rank in range(1, group.size):
                group.send(json.dumps(job | {"files": [file.name for file in files]}).encode(), rank)
                for file in files:
                    group.send(file.read_bytes(), rank)


@contextmanager
def _reporting_errors(store: dist.Store) -> Iterator[None]:
    """A rank that fails leaves its error in the store, and closes its connections."""
    try:
        yield
    except LostRankError:
        if not store.check(["error"]):
            raise
        kind, rank, message = json.loads(store.get("error"))
        error = {"input": InputError, "memory": MemoryError}.get(kind, RuntimeError)
        raise error(f"On rank {rank}: {message}") from None
