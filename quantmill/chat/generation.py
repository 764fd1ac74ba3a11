"""Greedy generation in the runtime that will serve a folder: ONNX Runtime GenAI or, for Optimum's, ONNX Runtime."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import onnxruntime as ort

from quantmill.chat.folder import ExportFolder
from quantmill.chat.runtime import Decoder

# Takes a prompt and a number of tokens. It yields each as it is computed, and goes on past an end token if told to.
Generate = Callable[[Sequence[int], int, bool], Iterator[int]]


def open_generator(folder: ExportFolder, threads: int) -> tuple[Generate, str]:
    """Return it with the runtime's name. 0 threads: one a core."""
    if not folder.is_genai:
        return partial(_in_onnxruntime, Decoder(folder, threads)), f"ONNX Runtime {ort.__version__}"
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime_genai as genai

    config = genai.Config(str(folder.path))
    if threads:
        config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    model = genai.Model(config)

    def generate(prompt: Sequence[int], count: int, never_ends: bool) -> Iterator[int]:
        length, parameters = len(prompt) + count, genai.GeneratorParams(model)
        parameters.set_search_options(
            do_sample=False, num_beams=1, repetition_penalty=1.0, max_length=length, min_length=length * never_ends
        )
        generator = genai.Generator(model, parameters)
        generator.append_tokens(np.array(prompt, np.int32))
        while not generator.is_done():
            generator.generate_next_token()
            yield int(generator.get_next_tokens()[0])

    return generate, f"ONNX Runtime GenAI {genai.__version__}"


def _in_onnxruntime(decoder: Decoder, prompt: Sequence[int], count: int, never_ends: bool) -> Iterator[int]:
    step, tokens = decoder.start(1, len(prompt) + count), list(prompt)
    for _ in range(count):
        tokens = [int(step(np.array([tokens]))[0, -1].argmax())]
        yield tokens[0]
