"""The settings of a run in MLflow, and of its promotion in the registry."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from quantmill.errors import InputError, require_choice

DEFAULT_ALIAS = "champion"
_LONGEST_NAME = 250
# Promotion, recovery and `quantmill compare` go by these tags, and a run would overwrite the others.
_OWN_TAGS = re.compile(
    r"(mlflow|quantmill|prefect|hash|source|host|stage|version|registry|evidence|gates|best|trials)\..*"
    r"|output_dir|device|score_name|gates|fallback|error|arguments|objective|trials"
)


@dataclass(frozen=True)
class RegistrySettings:
    alias: str = DEFAULT_ALIAS
    promote: str = "better"

    def __post_init__(self) -> None:
        require_choice("registry.promote", self.promote, ["better", "always", "never"])
        if not re.fullmatch(r"(?!(latest|v\d+)$)[\w-]{1,200}", self.alias, re.IGNORECASE):
            raise InputError(
                f"registry.alias cannot be '{self.alias}'. Use letters, digits, _ and - only; MLflow reserves "
                "'latest' and names like 'v1'."
            )


@dataclass(frozen=True)
class RunSettings:
    name: str | None = None
    tags: dict[str, Any] = field(default_factory=dict)
    copy_model: bool = False  # Uploads the model even if the server has it from an earlier run.

    def __post_init__(self) -> None:
        if self.name is not None and not 0 < len(self.name.strip()) <= len(self.name) <= _LONGEST_NAME:
            raise InputError(f"run.name needs 1 to {_LONGEST_NAME} characters. Give null for the usual name.")
        for name in self.tag_texts():
            if len(name) > _LONGEST_NAME or not re.fullmatch(r"\w[\w. -]*(/\w[\w. -]*)*", name):
                raise InputError(f"run.tags cannot have the key '{name}'. Use letters, digits, spaces and . _ - /")
            if _OWN_TAGS.fullmatch(name):
                raise InputError(f"run.tags cannot have the key '{name}', which quantmill or MLflow uses. Rename it.")

    def tag_texts(self) -> dict[str, str]:
        return dict(_flattened(self.tags, ""))


def _flattened(tags: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    """Hydra reads `run.tags.git.branch=main` as a map in a map."""
    for name, value in tags.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")
        elif value is not None:
            yield f"{prefix}{name}", str(value).lower() if isinstance(value, bool) else str(value)
