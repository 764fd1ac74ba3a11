"""A model's tokenizer with its chat template and its special tokens."""

from functools import cached_property

from quantmill.chat.folder import GENAI_CONFIG, ExportFolder
from quantmill.data.io.chat_template import ChatTemplate
from quantmill.data.io.tokenizer import Tokenizer

_NO_LIMIT = 2**30
_TOKEN_CONFIGS = "generation_config.json", "config.json"
_TURNS = "\ue000", "\ue001", "\ue002"  # Private characters, which no template holds.


class ChatTokenizer:
    def __init__(self, folder: ExportFolder) -> None:
        self.tokenizer = Tokenizer(str(folder.path), _NO_LIMIT)
        self._template = ChatTemplate.find(folder.path)
        configs = folder.config(GENAI_CONFIG).get("model", {}), *map(folder.config, _TOKEN_CONFIGS)
        ends = (config.get("eos_token_id") for config in configs)
        self.end_tokens = {token for end in ends for token in (end if isinstance(end, list) else [end])} - {None}

    @property
    def has_template(self) -> bool:
        return self._template is not None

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
        assert self._template is not None
        return self._template.render(messages, awaits_answer)
