"""The quantized files together, generating beside the float ones."""

from collections import deque
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch

from quantmill.backends import Backend
from quantmill.data import Samples
from quantmill.findings import Findings
from quantmill.graph.io.model_folder import ModelFolder
from quantmill.metrics import Scorer
from quantmill.stages.batches import tracked_batches
from quantmill.stages.sqnr import ErrorSums
from quantmill.stages.verify.latency import timing_findings
from quantmill.stages.verify.runners import scoring_runner
from quantmill.stages.verify.stopwatch import time_pair
from quantmill.usage.generation import TEXT_OUTPUT, Generator

_FOLLOWED = 16  # Samples on which the logits are compared.
_TIMED_AMONG = 5


def compare(
    source: ModelFolder,
    exported: ModelFolder,
    backend: Backend,
    samples: Samples,
    scorers: list[Scorer],
) -> Findings:
    """Update the float and the quantized model's scorers, if any. Return the logits' SQNR along the float text."""
    in_float, quantized, sums = Generator(source), Generator(exported, partial(scoring_runner, backend)), ErrorSums()
    same = total = 0
    for number, batch in enumerate(tracked_batches(samples, "Generating")):
        encoded = [side.encode(batch.inputs) for side in (in_float, quantized)]
        prompt, logits = in_float.prompt(encoded[0]), []
        for step in in_float.steps(encoded[0], prompt):
            logits.append(step.logits.copy())
        for scorer, tokens in zip(scorers, (step.tokens, quantized.tokens(encoded[1])), strict=False):
            scorer.update({TEXT_OUTPUT: np.array([in_float.text(tokens)], object)}, batch)
        if number < _FOLLOWED:
            following = quantized.steps(encoded[1], prompt, step.tokens[len(prompt) :])
            for expected, actual in zip(logits, following, strict=True):
                sums.add(torch.from_numpy(expected), torch.from_numpy(actual.logits))
                same, total = same + int(expected.argmax() == actual.logits.argmax()), total + 1
    notes = [f"The texts were generated greedily, though the model's config asks for {in_float.rules.beams} beams."]
    metrics = {"sqnr_db": sums.sqnr_db, "same_top_token": 100 * same / total} if total else {}
    return Findings(metrics, notes=notes * (in_float.rules.beams > 1))


def measure_speed(
    source: ModelFolder, exported: ModelFolder, backend: Backend, samples: Samples, threads: int
) -> Findings:
    """Time a whole text of middling length. Both models follow the float one's tokens, so that their work is equal."""
    if not backend.can_time():
        return Findings()
    generators = [Generator(folder, lambda path: backend.open(path, threads)) for folder in (source, exported)]
    feeds = [batch.inputs for batch in samples.some(_TIMED_AMONG, 0).batches()]
    texts = sorted(
        ((generators[0].tokens(generators[0].encode(feed)), at) for at, feed in enumerate(feeds)),
        key=lambda item: len(item[0]),
    )
    tokens, at = texts[len(texts) // 2]
    timing = time_pair(
        [whole_run(each, feeds[at], tokens) for each in generators], threads, on_cpu=backend.timed_on_cpu
    )
    return timing_findings(timing, backend, lambda: "Keep the float model if speed is what you need.")


def whole_run(generator: Generator, inputs: Mapping[str, np.ndarray], tokens: list[int]) -> Callable[[], object]:
    return partial(_run, generator, inputs, tokens)


def _run(generator: Generator, inputs: Mapping[str, np.ndarray], tokens: list[int]) -> None:
    encoded = generator.encode(inputs)
    start = len(generator.prompt(encoded))
    deque(generator.steps(encoded, tokens[:start], tokens[start:]), maxlen=0)
