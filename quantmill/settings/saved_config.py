"""Settings as YAML that OmegaConf reads back unchanged."""

import dataclasses
import re
from pathlib import Path
from typing import Any

import yaml

from quantmill.errors import InputError
from quantmill.settings.builder import build
from quantmill.settings.methods import with_arguments_inline
from quantmill.settings.run import Settings
from quantmill.settings.yaml_file import read_yaml

# What every config.yaml holds since format 1, and no file written by hand is likely to.
_SAVED_KEYS = {"format_version", "model", "data", "eval", "precision", "overrides", "calibration", "train", "target"}


def is_saved_config(content: Any) -> bool:
    """Return whether `content` is that of a run's config.yaml, perhaps with values edited since."""
    return isinstance(content, dict) and content.keys() >= _SAVED_KEYS and isinstance(content["target"], dict)


def migrated(content: Any) -> Any:
    """A run from before `data.discover` read nothing beside its model or its data, and neither does its replay."""
    if is_saved_config(content) and isinstance(content["data"], dict):
        return content | {"data": {"discover": False} | content["data"]}
    return content


def read_saved(file: Path) -> Settings:
    """Read a run's config.yaml without OmegaConf."""
    if not is_saved_config(content := read_yaml(file, str(file))):
        raise InputError(f"{file} is not a run's config.yaml. Give the output_dir of a run.")
    return build(Settings, _unescaped(migrated(content)))


def _unescaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {_unescaped(key): _unescaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_unescaped(item) for item in value]
    return re.sub(r"(\\*)\1\\\$\{", r"\1${", value) if isinstance(value, str) else value


def as_yaml(settings: Settings) -> str:
    content = dataclasses.asdict(settings, dict_factory=with_arguments_inline)
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def without_interpolations(text: str) -> str:
    """Escape each `${`, which OmegaConf would resolve."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> Any:
        quote = None if text[:1].isalpha() else "'"  # OmegaConf would take a bare 1e3 for a number.
        return self.represent_scalar("tag:yaml.org,2002:str", without_interpolations(text), quote)


_Dumper.add_representer(str, _Dumper.represent_text)
