"""The option parser that the commands share."""

import argparse
from typing import NoReturn

from quantmill.errors import InputError, suggest

_HYDRA_CONFIG_FLAGS = ("--config-path", "--config-dir", "--config-name", "-cp", "-cd", "-cn")


class Parser(argparse.ArgumentParser):
    """Takes its options from anywhere among the words, and reports mistakes as every other mistake is reported."""

    def __init__(self) -> None:
        super().__init__(add_help=False, allow_abbrev=False)

    def split(self, words: list[str]) -> tuple[argparse.Namespace, list[str]]:
        options, rest = self.parse_known_args(words)
        for flag in (word.partition("=")[0] for word in rest if word.startswith("-")):
            known = [*self._option_string_actions, "--help", "--version"]
            hint = "Name the file with --config FILE." if flag in _HYDRA_CONFIG_FLAGS else suggest(flag, known)
            raise InputError(f"There is no option {flag}. {hint} Settings are written key=value, without dashes.")
        return options, rest

    def only_options(self, words: list[str]) -> argparse.Namespace:
        options, rest = self.split(words)
        if rest:
            self.error(f"this command does not take '{rest[0]}'")
        return options

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See quantmill --help.")
