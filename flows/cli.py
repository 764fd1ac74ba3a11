"""The `quantmill` command. Help and config errors come before anything slow is imported."""

import argparse
import os
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

from quantmill.errors import InputError, suggest
from quantmill.flows import terminal
from quantmill.flows.arguments import to_overrides
from quantmill.flows.composing import compose_settings, hydra_session
from quantmill.flows.help import help_text
from quantmill.flows.running import inspect_model, run_once, run_sweep
from quantmill.flows.ui import DEFAULT_PORT, serve_ui
from quantmill.tasks.environment import quiet_dependencies

_HYDRA_CONFIG_FLAGS = ("--config-path", "--config-dir", "--config-name", "-cp", "-cd", "-cn")


def main(arguments: Sequence[str] | None = None) -> int:
    """Return the exit code: 0 done, 2 bad input or config, 1 anything else."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Being told to stop is as clean as Ctrl-C.
    quiet_dependencies()
    with terminal.showing_log():
        try:
            return _obey(words)
        except InputError as error:
            terminal.show_error(str(error))
            return 2
        except KeyboardInterrupt:
            terminal.show_error("Interrupted. Finished stages are kept, and the same command goes on from them.")
        except BrokenPipeError:  # As after `| head`. Python flushes the stream again at exit, and would complain.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        except Exception:
            traceback.print_exc()
    return 1


def _obey(words: list[str]) -> int:
    if "--help" in words or "-h" in words or words == ["help"]:
        print(help_text(), end="", flush=True)
        return 0
    if "--version" in words:
        print(f"quantmill {version('quantmill')}")
        return 0
    if not words or "=" in words[0] or words[0].startswith("-"):
        return _quantize(words)
    if words[0] in _COMMANDS:
        return _COMMANDS[words[0]](words[1:])
    hint = (
        f"Write model.path={words[0]} to quantize it." if words[0].endswith(".onnx") else suggest(words[0], _COMMANDS)
    )
    raise InputError(f"There is no command '{words[0]}'. {hint} Settings are written key=value; see quantmill --help.")


def _quantize(words: list[str]) -> int:
    parser = _Parser()
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("--config", type=Path)
    options, rest = parser.split(words)
    overrides = to_overrides(rest, options.multirun)
    with hydra_session(overrides, options.config):
        return run_sweep(overrides) if options.multirun else run_once(compose_settings(overrides))


def _inspect(words: list[str]) -> int:
    parser = _Parser()
    parser.add_argument("--config", type=Path)
    options, rest = parser.split(words)
    if rest and ("=" not in rest[0] or rest[0].endswith(".onnx")) and not rest[0].startswith("model.path="):
        rest[0] = f"model.path={rest[0]}"
    overrides = to_overrides(rest, multirun=False)
    with hydra_session(overrides, options.config):
        settings = compose_settings(overrides)
    if settings.model.path is None:
        raise InputError("Name the model to inspect, as in: quantmill inspect m.onnx")
    print(inspect_model(settings.model.path, settings), flush=True)
    return 0


def _ui(words: list[str]) -> int:
    parser = _Parser()
    parser.add_argument("--port", type=int, default=DEFAULT_PORT)
    options, rest = parser.split(words)
    if rest:
        raise InputError(f"quantmill ui does not take '{rest[0]}'. Its one option is --port PORT.")
    return serve_ui(options.port)


_COMMANDS: dict[str, Callable[[list[str]], int]] = {"inspect": _inspect, "ui": _ui}


class _Parser(argparse.ArgumentParser):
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

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See quantmill --help.")
