"""Runs the float model's generation, and keeps what each of its graphs was fed."""

import random
import shutil
from pathlib import Path

import numpy as np

from quantmill.data import Samples, Split, first
from quantmill.errors import InputError
from quantmill.graph import save_onnx
from quantmill.graph.io.merged_decoder import split_decoder
from quantmill.graph.io.model_folder import CACHED_STEP, ENCODER, FIRST_STEP, MERGED, ModelFolder
from quantmill.graph.io.reader import read_model
from quantmill.stages.batches import tracked_batches
from quantmill.usage.generation import Feed, Generator, feed_for, interface_at

_CHECKED = 4  # Samples on which each file is compared with its simulation.
# Each cached step holds all of the encoder's keys and values. The first step's samples calibrate its layers.
_STEPS, _STEP_BYTES = 32, 2e8


def graphs_in(folder: ModelFolder, traced: Path) -> dict[str, Path]:
    """Return the graphs to quantize. The first step leads, as it holds every weight of the decoder."""
    found = {
        name: traced / name if (traced / name).is_file() else folder.graph(name)
        for name in (FIRST_STEP, ENCODER, CACHED_STEP)
    }
    return {name: path for name, path in found.items() if path is not None}


def samples_in(traced: Path, graph: str, part: str) -> Path:
    return traced / Path(graph).stem / part


def trace(folder: ModelFolder, data: Split, seed: int, traced: Path) -> int:
    """Return the number of tokens that were generated for calibration."""
    if (merged := folder.graph(MERGED)) and not (folder.graph(FIRST_STEP) and folder.graph(CACHED_STEP)):
        for name, model in zip((FIRST_STEP, CACHED_STEP), split_decoder(read_model(merged), str(merged)), strict=True):
            save_onnx(model, traced / name, single_file_limit=0)
    generator, graphs, chance = Generator(folder), graphs_in(folder, traced), random.Random(seed)
    tokens = _record(generator, graphs, data.calibration, chance, traced, "data")
    _record(generator, graphs, first(data.select, _CHECKED), chance, traced, "eval")
    if CACHED_STEP in graphs:
        steps = [samples_in(traced, CACHED_STEP, part) for part in ("data", "eval")]
        if not steps[0].is_dir():
            raise InputError("The float model ends each text at its first token. Check the samples and data.prefix.")
        if not steps[1].is_dir():
            shutil.copytree(steps[0], steps[1])
    return tokens


def _record(
    generator: Generator, graphs: dict[str, Path], samples: Samples, chance: random.Random, traced: Path, part: str
) -> int:
    interfaces = {name: interface_at(path) for name, path in graphs.items()}
    count = steps = step_bytes = 0
    for number, batch in enumerate(tracked_batches(samples, "Generating")):
        encoded, kept = generator.encode(batch.inputs), dict[str, np.ndarray]()
        for at, step in enumerate(generator.steps(encoded)):
            kept = step.feed if at and chance.random() < 1 / at else kept  # Each cached step is as likely.
        count += at + 1
        # On the whole text at once, the first step's layers see what they see in all the steps.
        feeds = {ENCODER: batch.inputs, FIRST_STEP: feed_for(interfaces[FIRST_STEP], encoded, step.tokens[:-1])}
        if kept and CACHED_STEP in graphs and steps < _STEPS and (step_bytes < _STEP_BYTES or steps < _CHECKED):
            feeds[CACHED_STEP] = {spec.name: kept[spec.name] for spec in interfaces[CACHED_STEP].inputs}
            steps, step_bytes = steps + 1, step_bytes + sum(array.nbytes for array in feeds[CACHED_STEP].values())
        for name, feed in feeds.items():
            _save(feed, samples_in(traced, name, part) / f"{number:06}.npz")
    return count


def _save(feed: Feed, file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    np.savez(file, allow_pickle=False, **feed)
