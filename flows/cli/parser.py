"""The option parser that the commands share."""

import argparse
from pathlib import Path
from typing import NoReturn

from quantmill.errors import InputError, suggest
from quantmill.flows.config.session import Sources


class Parser(argparse.ArgumentParser):
    """Takes its options from anywhere among the words, and reports mistakes as every other mistake is reported."""

    def __init__(self) -> None:
        super().__init__(add_help=False, allow_abbrev=False)

    def split(self, words: list[str]) -> tuple[argparse.Namespace, list[str]]:
        options, rest = self.parse_known_args(words)
        for flag in (word.partition("=")[0] for word in rest if word.startswith("-")):
            hint = suggest(flag, self.flags())
            raise InputError(f"There is no option {flag}. {hint} Settings are written key=value, without dashes.")
        return options, rest

    def flags(self) -> list[str]:
        return [*self._option_string_actions, "--help", "--version"]

    def only_options(self, words: list[str]) -> argparse.Namespace:
        options, rest = self.split(words)
        if rest:
            self.error(f"this command does not take '{rest[0]}'")
        return options

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See quantmill --help.")


def add_config_options(parser: Parser) -> None:
    parser.add_argument("--config", type=Path, help="Start from this file, such as a run's config.yaml")
    folder = ("--config-dir", "-cd", "--config-path", "-cp")
    parser.add_argument(*folder, action="append", default=[], help="Look in this folder before the packaged configs")
    parser.add_argument("--config-name", "-cn", help="Start from this config of the search path")


def config_sources(options: argparse.Namespace) -> Sources:
    return Sources(options.config, options.config_dir, options.config_name)
