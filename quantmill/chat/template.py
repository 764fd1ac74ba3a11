"""A model's tokenizer with its chat template and its special tokens."""

import re
from datetime import datetime
from functools import cached_property
from typing import Any

from jinja2.sandbox import ImmutableSandboxedEnvironment

from quantmill.chat.folder import GENAI_CONFIG, ExportFolder
from quantmill.data.io.tokenizer import Tokenizer
from quantmill.errors import InputError, first_line

_NO_LIMIT = 2**30
_TOKEN_CONFIGS = "generation_config.json", "config.json"
_EXTENSIONS = ["jinja2.ext.loopcontrols"]
_GENERATION_TAG = re.compile(r"(\{%-?\s*)(end)?generation\b")
_TURNS = "\ue000", "\ue001", "\ue002"  # Private characters, which no template holds.
_FIXED_DATE = datetime(2025, 1, 1)  # Some templates write today's, and a run must be repeatable.


class ChatTokenizer:
    def __init__(self, folder: ExportFolder) -> None:
        self.tokenizer = Tokenizer(str(folder.path), _NO_LIMIT)
        self._config = config = folder.config("tokenizer_config.json")
        file, stated = folder.path / "chat_template.jinja", config.get("chat_template")
        if isinstance(stated, list):
            stated = next((item["template"] for item in stated if item["name"] == "default"), None)
        self._template: str | None = file.read_text(encoding="utf-8") if file.is_file() else stated
        configs = folder.config(GENAI_CONFIG).get("model", {}), *map(folder.config, _TOKEN_CONFIGS)
        ends = (config.get("eos_token_id") for config in configs)
        self.end_tokens = {token for end in ends for token in (end if isinstance(end, list) else [end])} - {None}

    @property
    def has_template(self) -> bool:
        return bool(self._template)

    def document(self, text: str) -> list[int]:
        return self.tokenizer.prefix + self.tokenizer.bare(text)

    def prompt(self, text: str) -> list[int]:
        """Return the tokens after which the model answers `text` or, without a template, continues it."""
        return self.tokenizer.bare(self._rendered([text], True)) if self.has_template else self.document(text)

    @cached_property
    def separators(self) -> tuple[str, str, str]:
        """What the template puts before the user's first message, before an answer, and before a further message."""
        opening, _, rest = self._rendered(list(_TURNS), False).partition(_TURNS[0])
        before_answer, _, rest = rest.partition(_TURNS[1])
        return opening, before_answer, rest.partition(_TURNS[2])[0]

    def _rendered(self, turns: list[str], awaits_answer: bool) -> str:
        messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(turns)]
        tokens = {name: _text(token) for name, token in self._config.items() if name.endswith("_token")}
        # The template comes with the model, so it must not reach Python's objects.
        environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=_EXTENSIONS)
        # transformers' own tag, which only marks the answers for training.
        source = _GENERATION_TAG.sub(lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}", self._template or "")
        try:
            return environment.from_string(source).render(
                tokens, messages=messages, add_generation_prompt=awaits_answer, strftime_now=_FIXED_DATE.strftime
            )
        except Exception as error:  # A template can raise anything.
            raise InputError(
                f"The model's chat template fails on a plain conversation: {first_line(error)}. "
                "Correct it, or remove it from a copy of the model's folder."
            ) from error


def _text(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token
