"""Block-wise distillation: each block, fed by the quantized blocks before it, is fitted to its float output."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from quantmill.data import Samples, first
from quantmill.executor import TorchExecutor
from quantmill.graph.nodes import name_of
from quantmill.quantization import Port, TensorQuantizationConfig
from quantmill.settings import TrainSettings
from quantmill.stages.blocks import (
    STUDENT,
    TARGET,
    TEACHER,
    ActivationCache,
    Block,
    Streams,
    activation_cache,
    find_blocks,
    with_inner_nodes,
)
from quantmill.stages.sqnr import SqnrMeter
from quantmill.stages.training.autocast import Autocast
from quantmill.stages.training.feed import Feed, drawn
from quantmill.stages.training.losses import Reference
from quantmill.stages.training.methods import Delegates, delegates_for
from quantmill.stages.training.qdrop import mixed
from quantmill.stages.training.schedule import steps_for
from quantmill.stages.training.unit import Unit
from quantmill.stages.training.validation import VALIDATION_SAMPLES, Merit, merit_of

# A block's gradients are less noisy than the whole model's, so its weights take a higher learning rate.
_WEIGHT_RATE_FACTOR = 4
BLOCK_SAMPLES = 1024  # Their activations are all kept, so a large data set would fill the disk.


def block_units(
    executor: TorchExecutor, fit: Samples, select: Samples, settings: TrainSettings, seed: int
) -> Iterator[Unit]:
    """Yield each block that has something to learn. It must be trained before the next is asked for."""
    plan = executor.plan
    untrained, steps = plan.groups(), steps_for(plan, settings, fit, of_block=True)
    settings = replace(settings, weight_rate=_WEIGHT_RATE_FACTOR * settings.weight_rate, steps=steps, epochs=None)
    with activation_cache(settings.cache_mb << 20) as cache:
        streams = _SplitStreams(executor, cache, first(fit, BLOCK_SAMPLES), first(select, VALIDATION_SAMPLES))
        blocks = find_blocks(plan)
        for number, block in enumerate(blocks, start=1):
            names = [name_of(inner) for node in block.nodes for inner in with_inner_nodes(node)]
            ports = [port for name in names if name in plan.operations for port in plan.operations[name].ports()]
            streams.run_teacher(block)
            delegates = delegates_for(plan, _claim(untrained, ports), ports, settings) if block.outputs else {}
            if any(delegate.trainable_tensors() for delegate in delegates.values()):
                yield _BlockUnit(streams, block, f"block {number} of {len(blocks)}", delegates, settings, seed)
            streams.move_past(block)


def _claim(
    untrained: dict[TensorQuantizationConfig, list[Port]], ports: list[Port]
) -> dict[TensorQuantizationConfig, list[Port]]:
    """A scale or a weight that several blocks use trains in the first, as the later ones build on its results."""
    roots = dict.fromkeys(port.config.dominated_by for port in ports if port.config.rounds)
    return {root: untrained.pop(root) for root in roots if root in untrained}


class _SplitStreams(Streams):
    def __init__(self, executor: TorchExecutor, cache: ActivationCache, fit: Samples, select: Samples) -> None:
        super().__init__(executor, cache)
        self.fit, self.held_out = self.add(fit.batches()), self.add(select.batches())


class _BlockUnit(Unit):
    loss_name = "block_loss"

    def __init__(
        self, streams: _SplitStreams, block: Block, title: str, delegates: Delegates, settings: TrainSettings, seed: int
    ) -> None:
        super().__init__(streams.executor, delegates, settings, seed)
        self._streams, self._outputs, self.title = streams, list(block.outputs), title
        self._autocast = Autocast(self.executor, settings.bfloat16)

    def read(self, step: int) -> Feed:
        streams = self._streams
        index = streams.fit[drawn(len(streams.fit), 1, self.seed, step)[0]]
        sides = (STUDENT, TARGET, TEACHER) if self.settings.drop else (STUDENT, TARGET)
        values = {f"{side}/{name}": value for side in sides for name, value in streams.cache[side, index].items()}
        return replace(Feed.of(streams.batches[index]), inputs=values)

    def targets(self, feed: Feed, step: int) -> tuple[Any, ...]:
        feed = feed.on(self.executor.device)
        reference = Reference.of(_side(feed, TARGET), self._outputs, feed.visible, self._outputs)
        return _side(feed, STUDENT), _side(feed, TEACHER), reference

    def loss(self, targets: tuple[Any, ...]) -> torch.Tensor:
        inputs, exact_inputs, reference = dict(targets[0]), *targets[1:]
        for name, exact in exact_inputs.items():
            if isinstance(exact, torch.Tensor) and exact.is_floating_point() and exact.shape == inputs[name].shape:
                inputs[name] = mixed(inputs[name], exact, self.settings.drop)
        student = self._autocast.student(inputs, self._outputs)
        return (reference.squared_errors(student) * reference.weights()).mean()

    def measure(self) -> dict[str, float]:
        streams, meter = self._streams, SqnrMeter(self._outputs)
        for index in streams.held_out:
            results = self.executor.run(streams.cache[STUDENT, index], self._outputs)
            meter.add(streams.cache[TARGET, index], results, streams.batches[index])
        return {"block_sqnr_db": meter.sqnr_db}

    def merit(self, metrics: dict[str, float]) -> Merit:
        return merit_of(*metrics.values())


def _side(feed: Feed, side: str) -> dict[str, Any]:
    return {key.partition("/")[2]: value for key, value in feed.inputs.items() if key.startswith(f"{side}/")}
