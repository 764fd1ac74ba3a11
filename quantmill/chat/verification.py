"""Verifies a folder by running it beside the float model: on prompts, on decoding steps, and on whole answers."""

import math
import statistics
import time
from collections.abc import Sequence
from itertools import takewhile

import numpy as np
import torch

from quantmill.chat.divergence import Divergence
from quantmill.chat.folder import ExportFolder
from quantmill.chat.generation import Generate, open_generator
from quantmill.chat.runtime import Decoder
from quantmill.chat.template import ChatTokenizer
from quantmill.errors import InputError
from quantmill.findings import Findings, VerificationError
from quantmill.memory import release_memory
from quantmill.progress import track
from quantmill.settings.run import POOR_KL

_DECODED = 16  # The last tokens of each window.
_ANSWER_TOKENS = 64
_PROMPTS = (
    "Explain in two sentences why the sky is blue.",
    "Write a Python function that reverses a string.",
    "Give me three tips for a job interview.",
)
_TIMED_PROMPT, _TIMED_STEPS, _ROUNDS = 128, 32, 3


def compare(reference: ExportFolder, exported: ExportFolder, windows: Sequence[np.ndarray]) -> Findings:
    """Each window's start is a prompt, and its last tokens are fed one at a time, on each model's own cache."""
    decoders, whole, decoding = (Decoder(reference), Decoder(exported)), Divergence(), Divergence()
    for ids in track(windows, "Verifying", len(windows)):
        steps, start = [it.start(1, len(ids)) for it in decoders], len(ids) - min(_DECODED, len(ids) // 2)
        for begin, end in [(0, start), *((place, place + 1) for place in range(start, len(ids)))]:
            exact, actual = (torch.from_numpy(step(ids[None, begin:end])[0]) for step in steps)
            if exact.isnan().any():
                raise InputError("The float model's logits are NaN on this text. Check the model's weights.")
            whole.add(exact, actual, torch.from_numpy(ids[begin + 1 : end + 1]))
            if begin:
                decoding.add(exact, actual)
    if not decoding.tokens:
        raise InputError("The text to verify on has no two tokens in a row. Give longer text.")
    if not math.isfinite(whole.kl):
        raise VerificationError(f"{exported.graphs[0]} gives logits that are not finite, and the float model does not.")
    float_score, score = whole.perplexities
    metrics = {"kl": whole.kl, "decode_kl": decoding.kl, "same_top_token": whole.same_top_token}
    details = {"windows": len(windows), "tokens": whole.tokens, "decoded": decoding.tokens}
    far = (
        f"The KL from the float model is {whole.kl:.3g}; above {POOR_KL}, answers are usually worse. "
        "Use a higher precision, or search=auto with gate.max_kl or gate.max_size_mb."
    )
    metrics |= {"float_score": float_score, "score": score}
    return Findings(metrics, [far] * (whole.kl > POOR_KL), score_name="perplexity", details={"compared": details})


def kl_by_window(reference: ExportFolder, others: Sequence[ExportFolder], windows: Sequence[np.ndarray]) -> np.ndarray:
    """Return `others` x `windows`. Each window is one prompt."""
    decoders, found = [Decoder(folder) for folder in (reference, *others)], np.zeros((len(others), len(windows)))
    for column, ids in enumerate(windows):
        exact, *rest = (torch.from_numpy(decoder.start(1, len(ids))(ids[None])[0]) for decoder in decoders)
        for row, actual in enumerate(rest):
            (divergence := Divergence()).add(exact, actual)
            found[row, column] = divergence.kl
    return found


def answer_prompts(reference: ExportFolder, exported: ExportFolder, context_length: int) -> Findings:
    answers = []
    for folder in (reference, exported):
        release_memory()
        tokenizer, (generate, _) = ChatTokenizer(folder), open_generator(folder, 0)
        answers.append([_answer(generate, tokenizer, prompt, context_length) for prompt in _PROMPTS])
        del generate
    rows = [
        dict(prompt=prompt, float=one, quantized=other) for prompt, one, other in zip(_PROMPTS, *answers, strict=True)
    ]
    return Findings(details={"answers": rows})


def _answer(generate: Generate, tokenizer: ChatTokenizer, prompt: str, context_length: int) -> str:
    ids = tokenizer.prompt(prompt)[-(context_length // 2) :]
    tokens = generate(ids, min(_ANSWER_TOKENS, context_length - len(ids)), False)
    return tokenizer.tokenizer.decode(list(takewhile(lambda token: token not in tokenizer.end_tokens, tokens)))


def measure_speed(
    reference: ExportFolder, exported: ExportFolder, text: np.ndarray, context_length: int, threads: int
) -> Findings:
    """The two take turns, so that other work on the machine slows both. The first round only warms up."""
    prompt = np.resize(text, min(_TIMED_PROMPT, context_length // 2)).tolist()
    steps = min(_TIMED_STEPS, context_length - len(prompt) - 1)
    (run_float, runtime), (run, _) = open_generator(reference, threads), open_generator(exported, threads)
    rounds = [[tokens_per_second(it, prompt, steps) for it in (run_float, run)] for _ in range(_ROUNDS + 1)][1:]
    metrics = {
        f"{side}{phase}_tokens_per_s": statistics.median(rates[model][index] for rates in rounds)
        for model, side in enumerate(("float_", ""))
        for index, phase in enumerate(("prefill", "decode"))
    }
    metrics["speedup"] = metrics["decode_tokens_per_s"] / metrics["float_decode_tokens_per_s"]
    return Findings(metrics, details={"timed": {"runtime": runtime, "prompt": len(prompt), "steps": steps}})


def tokens_per_second(generate: Generate, prompt: Sequence[int], steps: int) -> tuple[float, float]:
    """Return the rate of the prompt, and that of the median decoding step after it."""
    times = [time.perf_counter(), *(time.perf_counter() for _ in generate(prompt, steps + 1, True))]
    prefill, *decoding = np.diff(times).tolist()
    return len(prompt) / prefill, 1 / statistics.median(decoding)
