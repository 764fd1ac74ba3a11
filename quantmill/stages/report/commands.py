"""Command lines that mean the same after a POSIX shell, Hydra and OmegaConf have each read them."""

import glob
import re
import shlex
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from quantmill.settings import Override
from quantmill.settings.saved_config import without_interpolations
from quantmill.stages.report.run import Run


def command(run: Run, words: Sequence[str], folder_suffix: str) -> str:
    """Start from the run's config.yaml, and write beside its folder so that nothing is replaced."""
    folder = Path(run.settings.output_dir)
    beside = folder.with_name(f"{folder.name}-{folder_suffix}") if folder.name.strip(".") else folder / folder_suffix
    unknown = [f"{name}.path=YOUR_{name.upper()}" for name in run.in_memory]
    config = re.sub("^-", "./-", str(folder / "config.yaml"))
    return shlex.join(["quantmill", "--config", config, *unknown, *words, f"output_dir={beside}"])


def pattern_for(name: str) -> str:
    """Return the pattern that matches this name alone. What cannot be copied from a page matches any character."""
    return "".join(letter if letter.isprintable() else "?" for letter in glob.escape(f"/{name}")[1:])


def overrides_word(overrides: Sequence[Override]) -> str:
    entries = (
        ", ".join(f"{key}: {_literal(value)}" for key, value in asdict(override).items() if value)
        for override in overrides
    )
    return "overrides=[" + ", ".join(f"{{{entry}}}" for entry in entries) + "]"


def _literal(value: str | bool) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if re.fullmatch(r"float|fp8|w\d(a\d+)?", value):
        return value
    text = without_interpolations(value)
    return '"' + re.sub(r'(\\*)("|\Z)', lambda found: 2 * found[1] + (found[2] and '\\"'), text) + '"'
