"""`--cfg`, `--info` and `--hydra-help`: the config, shown and not run."""

import argparse
import io
import logging
from contextlib import redirect_stdout
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf, open_dict

from quantmill.credentials import redact
from quantmill.errors import InputError, require_choice, suggest
from quantmill.flows.config.arguments import first_values, literal, setting_names
from quantmill.flows.config.composition import Job, compose_config, hydras_folder, resolving, to_settings
from quantmill.flows.config.primary import PRIMARY
from quantmill.tasks.faults import private_api

INFO = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")


def show_config(job: Job, options: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    """Of a sweep, show the first trial."""
    overrides = first_values(job.overrides)
    print(redact(_config_text(overrides, options) if options.cfg else _hydras_text(overrides, options, parser)), end="")
    return 0


def _config_text(overrides: list[str], options: argparse.Namespace) -> str:
    config = compose_config(overrides)
    config.hydra.job.num = config.hydra.job.id = 0
    to_settings(config)  # What a run would refuse is refused here too.
    with resolving(config):
        with open_dict(config.hydra):
            del config.hydra.help, config.hydra.hydra_help
        plain: Any = OmegaConf.to_container(config, resolve=options.resolve)
        if folder := hydras_folder(config):
            plain["output_dir"] = folder if options.resolve else literal(folder)
    kept = {key: value for key, value in plain.items() if options.cfg in ("all", "hydra" if key == "hydra" else "job")}
    kept = literal(kept) if options.resolve else kept  # So that --config reads it back the same.
    if options.package in (None, "_global_"):
        return OmegaConf.to_yaml(kept)
    part: Any = kept
    for name in options.package.split("."):
        if not isinstance(part, dict) or name not in part:
            known = part if isinstance(part, dict) else setting_names()
            raise InputError(f"--cfg {options.cfg} has no {options.package}. {suggest(name, known)}")
        part = part[name]
    if isinstance(part, dict | list):
        return f"# @package {options.package}\n{OmegaConf.to_yaml(part)}"
    return f"{part}\n"


def _hydras_text(overrides: list[str], options: argparse.Namespace, parser: argparse.ArgumentParser) -> str:
    root, text = logging.getLogger(), io.StringIO()
    level, handlers = root.level, list(root.handlers)  # Hydra prints through the root logger.
    try:
        with private_api("hydra-core", "show its help and information"), redirect_stdout(text):
            hydra: Any = GlobalHydra.instance().hydra
            if options.hydra_help:
                parser.add_argument("overrides", nargs="*", help="Any key=value; quantmill --help lists them")
                hydra.hydra_help(None, parser, argparse.Namespace(overrides=["hydra/hydra_logging=none"]))
            else:
                require_choice("--info", options.info, INFO)
                compose_config(overrides)  # Stores the primary config for these overrides.
                hydra.show_info(options.info, PRIMARY, overrides)
    finally:
        root.setLevel(level)
        root.handlers = handlers
    return text.getvalue()
