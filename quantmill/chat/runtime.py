"""Runs a decoder in ONNX Runtime: a prompt, and then one token at a time on the filled cache."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from quantmill.chat.feeds import LOGITS, Feeds
from quantmill.chat.folder import GENAI_CONFIG, ExportFolder
from quantmill.ort_session import open_session, session_options

# Takes rows x tokens, and returns their logits: rows x tokens x vocabulary.
Step = Callable[[np.ndarray], np.ndarray]


class Decoder:
    def __init__(self, folder: ExportFolder, threads: int = 0) -> None:
        self._folder = folder
        self._graphs: dict[Path, tuple[ort.InferenceSession, Feeds]] = {
            graph: (open_session(graph, session_options(threads=threads)), Feeds.of(folder, graph))
            for graph in {folder.prompt_graph, folder.step_graph}
        }
        self._shares_buffer = folder.config(GENAI_CONFIG).get("search", {}).get("past_present_share_buffer", False)

    def start(self, rows: int, max_length: int) -> Step:
        """Return a function to call with the prompt, and then with each further token."""
        feeds = self._graphs[self._folder.prompt_graph][1]
        arrays = feeds.empty_cache(rows, max_length if self._shares_buffer else 0)
        cache: dict[str, Any] = {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in arrays.items()}
        past = 0

        def step(ids: np.ndarray) -> np.ndarray:
            nonlocal past
            session, feeds = self._graphs[self._folder.step_graph if past else self._folder.prompt_graph]
            binding, tokens, names = session.io_binding(), feeds.tokens(ids, past), feeds.cache_names
            for name, array in tokens.items():
                binding.bind_cpu_input(name, array)
            for name, value in cache.items():
                binding.bind_ortvalue_input(name, value)
            binding.bind_output(LOGITS)
            for present, name in names.items():
                if self._shares_buffer:  # The cache is then not copied at each step.
                    binding.bind_ortvalue_output(present, cache[name])
                else:
                    binding.bind_output(present)
            session.run_with_iobinding(binding)
            logits, *presents = binding.get_outputs()
            if not self._shares_buffer:
                # Copies, as the outputs of a binding keep it alive, and with it every earlier step's.
                copies = (ort.OrtValue.ortvalue_from_numpy(value.numpy().copy()) for value in presents)
                cache.update(zip(names.values(), copies, strict=True))
            past += ids.shape[1]
            return np.array(logits.numpy())

        return step
