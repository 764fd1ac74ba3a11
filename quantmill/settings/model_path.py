"""Tells a chat model's folder from a single model file, by its path alone."""

import os
import re
from pathlib import Path

HUB_SCHEME = "hf:/"  # One slash, so that a name which went through pathlib still counts.
_FILE_SUFFIX = re.compile(r"\.[a-z][a-z0-9_]*$", re.IGNORECASE)  # Not the end of "llama-3.2-1b".


def is_model_folder(path: object) -> bool:
    """Whether it is a repository on the hub, a folder in one, or a local folder with a model's config."""
    if not isinstance(path, str | os.PathLike):
        return False
    if (name := os.fspath(path)).startswith(HUB_SCHEME):
        parts = name.removeprefix(HUB_SCHEME).strip("/").split("/")
        return len(parts) < 3 or not _FILE_SUFFIX.search(parts[-1])
    folder = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib raises on an unknown user)
    return any(os.path.isfile(folder / config) for config in ("config.json", "genai_config.json"))  # noqa: PTH113


def chat_hint(path: object) -> str:
    """For a model that came without data: a sentence, if it looks like a chat model's path gone wrong."""
    if not isinstance(path, str | os.PathLike) or ":/" in (name := os.fspath(path)) or name.endswith((".onnx", ".pt2")):
        return ""
    problem = "no such folder" if os.path.exists(name) else "not there"  # noqa: PTH110
    return f" A chat model needs none, but is hf://OWNER/NAME or a folder with a config.json, and {name} is {problem}."
