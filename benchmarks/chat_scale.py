"""Quantize generated decoders of TinyLlama's width at several depths, and watch time and memory. 22 blocks are 1.1B."""

import argparse
import multiprocessing
import resource
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
from safetensors import safe_open

from benchmarks.generated_decoder import write_checkpoint
from benchmarks.processes import Record
from benchmarks.result_files import RESULTS, conditions, save
from quantmill.memory import release_memory
from quantmill.pipeline.chat_stages import CHAT_STAGES
from quantmill.pipeline.inputs import choose_device, open_inputs
from quantmill.pipeline.memory_runner import MemoryRunner
from quantmill.pipeline.state import RunState, run_stage
from quantmill.settings.keywords import settings_from_keywords

_SHAPE = dict(hidden_size=2048, intermediate_size=5632, num_attention_heads=32, num_key_value_heads=4)
_SHAPE |= dict(vocab_size=32000, max_position_embeddings=2048, tie_word_embeddings=False)


def _cpu_seconds() -> float:
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


def _watch(peaks: list[int], done: threading.Event) -> None:
    """Resident memory, with the builder's process and the mapped pages of files."""
    own = psutil.Process()
    while not done.wait(0.05):
        with suppress(psutil.Error):
            peaks[-1] = max(peaks[-1], sum(process.memory_info().rss for process in (own, *own.children())))


def measured(blocks: int, options: argparse.Namespace, folder: Path) -> Record:
    model = write_checkpoint(folder / "model", num_hidden_layers=blocks, **_SHAPE)
    with safe_open(model / "model.safetensors", "pt") as file:
        names = file.keys()
        count = sum(file.get_tensor(name).numel() for name in names)
    release_memory()
    given = dict(precision="w4", refine=options.refine, verify="none", search__floor_db=None, model__path=model)
    text = dict(data__samples=options.samples, data__max_length=options.length, output_dir=folder / "out")
    settings = settings_from_keywords(given | text)
    state = RunState(MemoryRunner(folder, choose_device("cpu")), settings, open_inputs(settings, folder))
    row: Record = {"blocks": blocks, "refine": options.refine, "billions": count / 1e9}
    peaks, done = [0], threading.Event()
    threading.Thread(target=_watch, args=(peaks, done), daemon=True).start()
    for name in ("build", "sample", "quantize", "write"):
        peaks.append(0)
        start, state = _cpu_seconds(), run_stage(CHAT_STAGES[name], state)
        row |= {f"{name}_cpu_seconds": _cpu_seconds() - start, f"{name}_peak_gb": peaks[-1] / 1e9}
    done.set()
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", nargs="+", type=int, default=[2, 4, 22])
    parser.add_argument("--refine", default="auto")
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--length", type=int, default=32)
    options = parser.parse_args()
    stated = conditions(settings=f"`data.samples={options.samples} data.max_length={options.length}`")
    spawn = multiprocessing.get_context("spawn")
    for blocks in options.blocks:
        with tempfile.TemporaryDirectory(prefix="quantmill-") as folder, ProcessPoolExecutor(1, spawn) as fresh:
            row = fresh.submit(measured, blocks, options, Path(folder)).result()
        save(RESULTS / "chat_scale.json", [row], stated, key=("blocks", "refine"))


if __name__ == "__main__":
    main()
