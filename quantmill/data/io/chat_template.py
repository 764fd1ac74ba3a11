"""A model's chat template, which turns a conversation into text."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quantmill.errors import InputError, first_line

if TYPE_CHECKING:
    from jinja2 import Template

_EXTENSIONS = ["jinja2.ext.loopcontrols"]
_GENERATION_TAG = re.compile(r"(\{%-?\s*)(end)?generation\b")
_FIXED_DATE = datetime(2025, 1, 1)  # Some templates write today's, and a run must be repeatable.


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    special_tokens: Mapping[str, Any]

    @classmethod
    def find(cls, folder: Path) -> "ChatTemplate | None":
        file, config_file = folder / "chat_template.jinja", folder / "tokenizer_config.json"
        try:
            config = json.loads(config_file.read_bytes()) if config_file.is_file() else {}
            source = file.read_text(encoding="utf-8") if file.is_file() else config.get("chat_template")
        except ValueError as error:
            raise InputError(f"Cannot read the tokenizer in {folder}: {first_line(error)}. Replace it.") from error
        if isinstance(source, list):
            source = next((item["template"] for item in source if item["name"] == "default"), None)
        tokens = {name: _text(token) for name, token in config.items() if name.endswith("_token")}
        return cls(source, tokens) if source else None

    def render(self, messages: Sequence[Mapping[str, Any]], awaits_answer: bool = False) -> str:
        given = dict(messages=messages, add_generation_prompt=awaits_answer, strftime_now=_FIXED_DATE.strftime)
        try:
            return self._compiled.render(self.special_tokens, **given)
        except Exception as error:  # A template can raise anything.
            roles = ", ".join(str(message["role"]) for message in messages[:6])
            raise InputError(
                f"The model's chat template fails on a conversation of {roles}: {first_line(error)}. Correct the "
                "conversation or the template, or remove that from a copy of the model's folder."
            ) from error

    @cached_property
    def _compiled(self) -> "Template":
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        # The template comes with the model, so it must not reach Python's objects.
        environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=_EXTENSIONS)
        # transformers' own tag, which only marks the answers for training.
        source = _GENERATION_TAG.sub(lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}", self.source)
        return environment.from_string(source)


def is_conversation(cell: Any) -> bool:
    return isinstance(cell, list) and all(isinstance(it, dict) and {"role", "content"} <= it.keys() for it in cell)


def _text(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token
