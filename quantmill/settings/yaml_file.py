"""Reads a user's YAML file, with errors that name the cause and the line."""

from pathlib import Path
from typing import Any

import yaml

from quantmill.errors import InputError, first_line


def read_yaml(file: Path, what: str) -> Any:
    """`what` names the file in messages."""
    try:
        return yaml.load(file.read_bytes(), _Loader)  # Given bytes, YAML finds the encoding by itself.
    except OSError as error:
        raise InputError(f"{what} cannot be read: {error.strerror}. Check the path.") from error
    except _RepeatedKeyError as error:
        raise InputError(f"{what} repeats the key {error}. Merge the two entries into one.") from error
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = f"{error.problem}, at line {mark.line + 1}" if mark else first_line(error)  # type: ignore[union-attr]
        raise InputError(
            f"{what} cannot be read, as it is not YAML: {cause}. Correct it, and save it as UTF-8."
        ) from error


class _RepeatedKeyError(Exception):
    pass


class _Loader(yaml.SafeLoader):
    """PyYAML silently keeps the last value of a repeated key."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, lines = super().compose_mapping_node(anchor), dict[tuple[str, str], int]()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.value != "<<"):
            line = key.start_mark.line + 1
            if (key.tag, key.value) in lines:
                raise _RepeatedKeyError(f"{key.value} at line {line}, after line {lines[key.tag, key.value]}")
            lines[key.tag, key.value] = line
        return node
