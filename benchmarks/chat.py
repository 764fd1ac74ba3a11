"""Quantize a chat model with quantmill, ONNX Runtime GenAI's builder and llama.cpp, and score all on the same text.

It needs the `chat` extra, the package gguf, and llama.cpp's programs on PATH. Files in --work are made only once.
"""

import argparse
import asyncio.base_events
import inspect
import json
import statistics
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch

from benchmarks.gguf_files import read_weights, write_gguf
from benchmarks.processes import ROOT, Record, environment, keep, kept, supervise
from benchmarks.result_files import RESULTS, conditions, save
from benchmarks.workspace import required
from quantmill.chat.divergence import Divergence
from quantmill.chat.folder import ExportFolder
from quantmill.chat.generation import open_generator
from quantmill.chat.runtime import Decoder
from quantmill.chat.source import open_chat
from quantmill.chat.verification import tokens_per_second
from quantmill.data.io.tokenizer import Tokenizer

_WINDOWS, _LENGTH, _IMATRIX_WINDOWS = 6, 512, 24
_PROMPT, _STEPS, _ROUNDS = 128, 32, 7
_TIMEOUT = 4 * 3600
_BASELINE = "genai-k_quant_last"
TITLES = {
    "genai-default": "GenAI int4",
    _BASELINE: "GenAI k_quant, 8-bit output layer",
    "llama-IQ4_XS": "llama.cpp IQ4_XS, WikiText-2",
    "llama-Q4_K_M": "llama.cpp Q4_K_M, WikiText-2",
    "quantmill-own": "quantmill w4, no data",
    "quantmill-wikitext": "quantmill w4, WikiText-2",
}


def _run(*command: object) -> str:
    words = list(map(str, command))
    return subprocess.run(words, env=environment(), check=True, stdout=subprocess.PIPE, text=True).stdout


def _texts(checkpoint: Path, wikitext: Path, calibration: Path) -> dict[str, np.ndarray]:
    """WikiText-2's last fifth is scored, and the rest is for calibration. The other text is Python's docs and code."""
    lines, tokens = wikitext.read_text(encoding="utf-8").splitlines(True), Tokenizer(str(checkpoint), _LENGTH).bare
    cut = len(lines) * 4 // 5
    calibration.write_text("".join(lines[:cut]), encoding="utf-8")
    held_out = tokens("".join(lines[cut:]))
    starts = np.linspace(0, len(held_out) - _LENGTH, _WINDOWS).astype(int)
    docs = [tokens(topics[name])[200:] for name in ("assignment", "formatstrings", "import")]
    code = [tokens(inspect.getsource(module))[2000:] for module in (argparse, textwrap, asyncio.base_events)]
    other = np.array([ids[:_LENGTH] for ids in docs + code])
    return {"wikitext": np.array([held_out[start : start + _LENGTH] for start in starts]), "other": other}


def _made(name: str, model: str, checkpoint: Path, work: Path) -> Path:
    (tool, _, kind), path, text = name.partition("-"), work / name, work / "calibration.txt"
    if (path if tool == "llama" else path / "genai_config.json").exists():
        return path
    if tool == "quantmill":
        words = [f"model.path={model}", "precision=w4", f"output_dir={path}", *[f"data.path={text}"] * (kind != "own")]
        with tempfile.TemporaryDirectory(dir=work) as home:
            command = [sys.executable, "-m", "quantmill", *words]
            run = supervise(command, work / f"{name}.log", _TIMEOUT, QUANTMILL_HOME=home)
        keep(work / f"{name}.json", required(run, name))
    elif tool == "genai":
        places, options = (
            ["-i", checkpoint, "-o", path, "-c", work / "cache"],
            ["--extra_options", f"algo_config={kind}"],
        )
        _run(sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", "int4", "-e", "cpu", *places, *options)
    else:
        source, imatrix = work / "float.gguf", work / "imatrix.gguf"
        if not imatrix.exists():
            write_gguf(checkpoint, source)
            sizes = ["-c", _LENGTH, "--chunks", _IMATRIX_WINDOWS, "-t", torch.get_num_threads(), "--no-ppl"]
            _run("llama-imatrix", "-m", source, "-f", text, "-o", imatrix, *sizes)
        _run("llama-quantize", "--imatrix", imatrix, source, path, kind, torch.get_num_threads())
    return path


def _in_transformers(checkpoint: Path, gguf: Path | None = None) -> Callable[[np.ndarray], torch.Tensor]:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    model.load_state_dict(read_weights(checkpoint, gguf) if gguf else {}, strict=False)
    return lambda ids: model(torch.tensor(ids[None])).logits[0]


def _in_onnxruntime(folder: Path) -> Callable[[np.ndarray], torch.Tensor]:
    decoder = Decoder(ExportFolder.at(folder), torch.get_num_threads())
    return lambda ids: torch.from_numpy(decoder.start(1, len(ids))(ids[None])[0])


def _speeds(path: Path, baseline: Path, prompt: list[int]) -> Record:
    """Each round times the file and then the baseline, on one thread."""
    other = open_generator(ExportFolder.at(baseline), 1)[0]
    own = open_generator(ExportFolder.at(path), 1)[0] if path.is_dir() else None

    def rates() -> list[float]:
        if own is not None:
            return list(tokens_per_second(own, prompt, _STEPS))
        tests = _run("llama-bench", "-m", path, "-t", 1, "-p", _PROMPT, "-n", _STEPS, "-r", 1, "-o", "json")
        return [test["avg_ts"] for test in json.loads(tests)]

    rounds = [(*rates(), tokens_per_second(other, prompt, _STEPS)[1]) for _ in range(_ROUNDS)]
    found = zip(*((prefill, decode, decode / base) for prefill, decode, base in rounds), strict=True)
    return dict(zip(("prefill", "decode", "decode_ratio"), map(statistics.median, found), strict=True))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds wikitext2/valid.txt")
    parser.add_argument("--model", default="hf://HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--files", nargs="+", choices=TITLES, default=list(TITLES))
    parser.add_argument("--work", type=Path, default=ROOT / "benchmarks" / ".work" / "chat")
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--timed", action="store_true", help="also time each file, which needs an idle machine")
    options = parser.parse_args()
    checkpoint, title = open_chat(options.model, trust=False).folder, options.model.rpartition("/")[2]
    (work := options.work.absolute() / title).mkdir(parents=True, exist_ok=True)
    texts = _texts(checkpoint, options.data / "wikitext2" / "valid.txt", work / "calibration.txt")
    run_float = _in_transformers(checkpoint)
    exact = {kind: list(map(run_float, windows)) for kind, windows in texts.items()}
    for name in options.files:
        path = _made(name, options.model, checkpoint, work)
        run = _in_onnxruntime(path) if path.is_dir() else _in_transformers(checkpoint, path)
        size = sum(file.stat().st_size for file in (path.glob("model.onnx*") if path.is_dir() else [path]))
        row: Record = {"name": title, "file": TITLES[name], "mb": size / 1e6}
        for kind, windows in texts.items():
            divergence = Divergence()
            for ids, logits in zip(windows, exact[kind], strict=True):
                divergence.add(logits, run(ids), torch.tensor(ids[1:]))
            figures = divergence.kl, divergence.same_top_token, *divergence.perplexities
            row |= {f"{kind}_{key}": it for key, it in zip(("kl", "same", "float_ppl", "ppl"), figures, strict=True)}
        if (made := kept(work / f"{name}.json")) is not None:
            row |= {"minutes": made["wall_seconds"] / 60, "peak_gb": made["peak_mb"] / 1000}
        if options.timed:
            baseline = _made(_BASELINE, options.model, checkpoint, work)
            row |= _speeds(path, baseline, texts["wikitext"][0, :_PROMPT].tolist())
        save(options.results / "chat.json", [row], conditions(), key=("name", "file"))


if __name__ == "__main__":
    main()
