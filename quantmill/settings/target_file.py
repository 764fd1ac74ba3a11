"""A user's own target: one YAML file, anywhere."""

import os
from pathlib import Path
from typing import Any

from quantmill.errors import InputError, require_choice
from quantmill.settings.builder import build
from quantmill.settings.target import Target
from quantmill.settings.yaml_file import read_yaml


def is_target_file(choice: object) -> bool:
    return isinstance(choice, os.PathLike) or (isinstance(choice, str) and choice.lower().endswith((".yaml", ".yml")))


def read_target_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the file's checked content. A target without a name takes the file's."""
    file = Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib raises on an unknown user)
    content = read_yaml(file, f"The target {file}")
    if not isinstance(content, dict) or not content.get("precisions") or not content.get("rules"):
        raise InputError(f"The target {file} needs the keys precisions and rules. See docs/reference/targets.md.")
    content = {"name": file.stem, **content}
    try:
        require_known_ops(build(Target, content, "target"))
    except InputError as error:
        raise InputError(f"In {file}: {error}") from error
    return content


def require_known_ops(target: Target) -> None:
    import onnx.defs  # Too slow to load for every command.

    known = sorted(schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain)
    for rule in target.rules:
        for op_type in rule.ops:
            require_choice("An op in target.rules", op_type, known)
