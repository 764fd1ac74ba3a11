"""Samples carried through the float and the quantized model side by side, a block at a time."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from quantmill import ops
from quantmill.data import Batch
from quantmill.executor import TorchExecutor
from quantmill.graph.analysis.selections import holding
from quantmill.stages.blocks.cache import ActivationCache
from quantmill.stages.blocks.partition import Block

# Of each batch, the cache holds what crosses the last cut in both models, and the float model's next results.
STUDENT, TEACHER, TARGET = "student", "teacher", "target"


class Streams:
    """Inputs and targets are kept under one key a batch, so no shuffle can mispair them."""

    def __init__(self, executor: TorchExecutor, cache: ActivationCache) -> None:
        self.executor, self.cache = executor, cache
        self.batches: list[Batch] = []  # Without their inputs.

    def add(self, batches: Iterable[Batch]) -> range:
        start = len(self.batches)
        for index, batch in enumerate(batches, start):
            inputs = {name: ops.to_torch(array) for name, array in batch.inputs.items()}
            self.cache[STUDENT, index] = self.cache[TEACHER, index] = inputs
            self.batches.append(replace(batch, inputs={}))
        return range(start, len(self.batches))

    @torch.no_grad()
    def run_teacher(self, block: Block) -> None:
        names = list(dict.fromkeys(block.outputs + block.carried + block.held))
        for index in range(len(self.batches)):
            target = self.cache[TARGET, index] = self.executor.run(self.cache[TEACHER, index], names, quantized=False)
            if block.held:
                self.cache[STUDENT, index] = holding(self.cache[STUDENT, index], target, block.held)

    @torch.no_grad()
    def move_past(self, block: Block) -> None:
        for index in range(len(self.batches)):
            target, self.cache[TARGET, index] = self.cache[TARGET, index], {}
            self.cache[TEACHER, index] = {name: target[name] for name in block.carried}
            self.cache[STUDENT, index] = self.executor.run(self.cache[STUDENT, index], block.carried)
