"""Tells a model's folder from a single file, and a chat model from any other. It downloads nothing."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path

HUB_SCHEME = "hf:/"  # One slash, so that a name which went through pathlib still counts.
_FILE_SUFFIX = re.compile(r"\.[a-z][a-z0-9_]*$", re.IGNORECASE)  # Not the end of "llama-3.2-1b".
_DECODER = re.compile(r"ForCausalLM|(?<!With)LMHeadModel|ChatGLM")  # In an architecture's name.


def is_model_folder(path: object) -> bool:
    """Whether it is a repository on the hub, a folder in one, or a local folder with a model's config or graphs."""
    if not isinstance(path, str | os.PathLike):
        return False
    if (name := os.fspath(path)).startswith(HUB_SCHEME):
        parts = name.removeprefix(HUB_SCHEME).strip("/").split("/")
        return len(parts) < 3 or not _FILE_SUFFIX.search(parts[-1])
    folder = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib raises on an unknown user)
    patterns = "config.json", "genai_config.json", "*.onnx", "onnx/*.onnx"
    return os.path.isdir(folder) and any(any(folder.glob(pattern)) for pattern in patterns)  # noqa: PTH112


def is_chat_config(folder: Path) -> bool:
    if (folder / "genai_config.json").is_file():
        return True
    if any(folder.glob("encoder_model.onnx")) or any(folder.glob("onnx/encoder_model.onnx")):
        return False
    with suppress(OSError, AttributeError, TypeError, ValueError):  # The folder's reader says what is wrong with it.
        if architectures := json.loads((folder / "config.json").read_bytes()).get("architectures"):
            return bool(_DECODER.search(architectures[0]))
        return any(folder.glob("decoder_*.onnx"))
    return False


def may_be_chat(path: object) -> bool | None:
    """Return None for a model on the hub, whose config is not at hand."""
    if not (isinstance(path, str | os.PathLike) and is_model_folder(path)):
        return False
    name = os.fspath(path)
    return None if name.startswith(HUB_SCHEME) else is_chat_config(Path(os.path.expanduser(name)))  # noqa: PTH111


def chat_hint(path: object) -> str:
    """For a model that came without data: a sentence, if it looks like a chat model's path gone wrong."""
    if not isinstance(path, str | os.PathLike) or ":/" in (name := os.fspath(path)) or name.endswith((".onnx", ".pt2")):
        return ""
    problem = "no such folder" if os.path.exists(name) else "not there"  # noqa: PTH110
    return f" A chat model needs none, but is hf://OWNER/NAME or a folder with a config.json, and {name} is {problem}."
