"""Greedy generation with an encoder and a decoder, one sample at a time, as generation_config.json asks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from quantmill.data.input_shapes import fixed
from quantmill.data.io.tokenizer import Tokenizer
from quantmill.errors import InputError
from quantmill.graph.interface import Interface, TensorSpec
from quantmill.graph.io.hub import read_config
from quantmill.graph.io.merged_decoder import SWITCH
from quantmill.graph.io.model_folder import CACHED_STEP, ENCODER, FIRST_STEP, MERGED, ModelFolder
from quantmill.graph.io.protos import interface_of
from quantmill.graph.io.validation import checked_skeleton
from quantmill.ort_session import Runner, open_runner

Feed = dict[str, np.ndarray]

TEXT_OUTPUT = "text"
_PAST, _PRESENT = "past_key_values.", "present."
_MAX_TOKENS = 256  # Where the configs state no length. transformers stops at 20, in the middle of most sentences.


class Step(NamedTuple):
    feed: Feed
    logits: np.ndarray  # For the next token.
    tokens: list[int]  # So far, with the prompt and this step's choice.


class Rules:
    """What generation_config.json says of the prompt, the end and the tokens that are allowed."""

    def __init__(self, folder: Path) -> None:
        model = read_config(folder / "config.json")
        stated = {**model.get("decoder", {}), **model, **read_config(folder / "generation_config.json")}
        self._config = config = {name: value for name, value in stated.items() if value is not None}
        if (start := config.get("decoder_start_token_id", config.get("bos_token_id"))) is None:
            raise InputError(f"The configs in {folder} have no decoder_start_token_id. Save the model's own there.")
        self.start, self.ends = int(start), set(np.ravel(config.get("eos_token_id", [])).tolist())
        self.languages: dict[str, int] = config.get("lang_to_id") or {}
        self.beams = int(config.get("num_beams", 1))
        length = config.get("max_length", 0)
        positions = config.get("max_target_positions") or config.get("max_position_embeddings") or np.inf
        self.length = int(min(config.get("max_new_tokens", 0) or (length if length > 20 else _MAX_TOKENS), positions))

    def prompt(self, detect: Callable[[], np.ndarray]) -> list[int]:
        """`detect` gives the logits after the start, from which Whisper takes the language."""
        config = self._config
        forced = [token for _, token in sorted(config.get("forced_decoder_ids", ()), key=lambda pair: pair[0])]
        if self.languages:
            tokens, stated = (
                list(self.languages.values()),
                self.languages.get(f"<|{config.get('language', '').strip('<|>')}|>"),
            )
            language = stated or (forced[0] if forced else None) or tokens[int(detect()[tokens].argmax())]
            task = config.get("task_to_id", {}).get(config.get("task", "transcribe"))
            forced = [language, *([task] if task and ("task" in config or not forced[1:]) else forced[1:2])]
        if (plain := config.get("no_timestamps_token_id")) is not None and plain not in forced:
            forced.append(plain)
        if not forced and "forced_bos_token_id" in config:
            forced = [config["forced_bos_token_id"]]
        return [self.start, *(token for token in forced if token is not None)]

    def choose(self, logits: np.ndarray, tokens: list[int], is_first: bool) -> int:
        config, scores = self._config, np.nan_to_num(logits.astype(np.float32), nan=-np.inf)
        if (penalty := config.get("repetition_penalty", 1)) != 1:
            scores[tokens] = np.where(scores[tokens] > 0, scores[tokens] / penalty, scores[tokens] * penalty)
        banned = [*config.get("suppress_tokens", ()), *(config.get("begin_suppress_tokens", ()) if is_first else ())]
        banned += [words[0] for words in config.get("bad_words_ids", ()) if len(words) == 1]
        banned += self.ends if len(tokens) < config.get("min_length", 0) else ()
        if size := config.get("no_repeat_ngram_size"):
            runs = (tokens[at : at + size] for at in range(len(tokens) - size + 1))
            banned += [run[-1] for run in runs if run[:-1] == tokens[len(tokens) - size + 1 :]]
        scores[[token for token in banned if token < len(scores)]] = -np.inf
        return int(scores.argmax())


class Generator:
    """It runs the merged decoder where there is one, as Optimum and Transformers.js do."""

    def __init__(self, folder: ModelFolder, open_graph: Callable[[Path], Runner] = open_runner) -> None:
        self.rules, self._tokenizer = Rules(folder.path), Tokenizer(str(folder.path), _MAX_TOKENS)
        merged, first = folder.graph(MERGED), folder.graph(FIRST_STEP)
        paths = folder.graph(ENCODER), merged or first, merged or folder.graph(CACHED_STEP) or first
        opened = {path: (open_graph(path), interface_at(path)) for path in dict.fromkeys(paths) if path}
        self._encoder, self._first, self._later = (opened[path] for path in paths if path)

    def __call__(self, inputs: Mapping[str, np.ndarray]) -> dict[str, Any]:
        """As a model whose one output is its text."""
        return {TEXT_OUTPUT: np.array([self.text(self.tokens(self.encode(inputs)))], object)}

    def text(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(list(tokens)).strip()

    def tokens(self, encoded: Feed) -> list[int]:
        for step in self.steps(encoded):
            tokens = step.tokens
        return tokens

    def encode(self, inputs: Mapping[str, np.ndarray]) -> Feed:
        """Return what the decoder reads of the encoder."""
        outputs = self._encoder[0](inputs)
        hidden = outputs.get("last_hidden_state", next(iter(outputs.values())))
        mask = inputs.get("attention_mask", np.ones(hidden.shape[:2], np.int64))
        return {"encoder_hidden_states": hidden, "encoder_attention_mask": mask}

    def prompt(self, encoded: Feed) -> list[int]:
        run, interface = self._first
        return self.rules.prompt(lambda: run(feed_for(interface, encoded, [self.rules.start]))["logits"][0, -1])

    def steps(self, encoded: Feed, prompt: list[int] | None = None, following: Sequence[int] = ()) -> Iterator[Step]:
        """With `following`, those tokens come after the prompt, whatever the model would choose."""
        tokens, known = list(prompt or self.prompt(encoded)), dict(encoded)
        start, (run, interface), done = len(tokens), self._first, 0
        while True:
            outputs = run(feed := feed_for(interface, known, tokens, done))
            logits, count = outputs["logits"][0, -1], len(tokens) - start
            chosen = self.rules.choose(logits, tokens, not count)
            yield Step(feed, logits, tokens := [*tokens, following[count] if following else chosen])
            if (
                count + 1 == len(following)
                if following
                else chosen in self.rules.ends or len(tokens) >= self.rules.length
            ):
                return
            # After the first step, a merged decoder gives empty placeholders for the encoder's keys and values.
            known |= {
                _PAST + name.removeprefix(_PRESENT): item
                for name, item in outputs.items()
                if name.startswith(_PRESENT) and item.size
            }
            run, interface = self._later
            done = len(tokens) - 1 if any(spec.name.startswith(_PAST) for spec in interface.inputs) else 0


def interface_at(path: Path) -> Interface:
    return interface_of(checked_skeleton(path).proto)


def feed_for(interface: Interface, known: Mapping[str, np.ndarray], tokens: Sequence[int], done: int = 0) -> Feed:
    """Return a decoder's inputs for the tokens after the first `done`, which the cache in `known` holds."""
    return {
        spec.name: known[spec.name] if spec.name in known else _made(spec, tokens, done) for spec in interface.inputs
    }


def _made(spec: TensorSpec, tokens: Sequence[int], done: int) -> np.ndarray:
    if spec.name in ("input_ids", "decoder_input_ids"):
        return np.array([tokens[done:]], spec.dtype)
    if spec.name == SWITCH:
        return np.array([done > 0])
    if spec.name in ("cache_position", "position_ids"):
        return np.arange(done, len(tokens), dtype=spec.dtype).reshape([1, -1][-len(spec.shape or [1]) :])
    if spec.name in ("attention_mask", "decoder_attention_mask"):
        return np.ones((1, len(tokens)), spec.dtype)
    if spec.name.startswith(_PAST) and not done:
        return np.zeros([fixed(size) or int(axis != 2) for axis, size in enumerate(spec.shape or ())], spec.dtype)
    raise InputError(
        f"The decoder takes {spec}, which generation cannot provide. Give the checkpoint, or Optimum's export."
    )
