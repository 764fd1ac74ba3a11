"""Settings as YAML that OmegaConf reads back unchanged."""

import dataclasses
import re
from typing import Any

import yaml

from quantmill.settings.run import Settings

# What every config.yaml holds since format 1, and no file written by hand is likely to.
_SAVED_KEYS = {"format_version", "model", "data", "eval", "precision", "overrides", "calibration", "train", "target"}


def is_saved_config(content: Any) -> bool:
    """Return whether `content` is that of a run's config.yaml, perhaps with values edited since."""
    return isinstance(content, dict) and content.keys() >= _SAVED_KEYS and isinstance(content["target"], dict)


def as_yaml(settings: Settings) -> str:
    return yaml.dump(dataclasses.asdict(settings), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def without_interpolations(text: str) -> str:
    """Escape each `${`, which OmegaConf would resolve."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> Any:
        quote = None if text[:1].isalpha() else "'"  # OmegaConf would take a bare 1e3 for a number.
        return self.represent_scalar("tag:yaml.org,2002:str", without_interpolations(text), quote)


_Dumper.add_representer(str, _Dumper.represent_text)
