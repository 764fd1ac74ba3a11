"""The commands and their options. Help and config errors come before anything slow is imported."""

import argparse
import traceback
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

from quantmill.errors import InputError, suggest
from quantmill.flows.cli import terminal
from quantmill.flows.cli.cache import show_cache
from quantmill.flows.cli.compare import FORMATS, compare
from quantmill.flows.cli.deploy import deploy
from quantmill.flows.cli.handlers import inspect_model, log_unlogged, run_once
from quantmill.flows.cli.help import help_text
from quantmill.flows.cli.interrupts import INTERRUPTED
from quantmill.flows.cli.ui import serve_ui
from quantmill.flows.config.arguments import to_overrides
from quantmill.flows.config.composition import compose_settings, given_keys, hydra_session
from quantmill.flows.sweep.run import run_sweep
from quantmill.settings.unused import warn_of_unused
from quantmill.tasks.environment import DEFAULT_PORT
from quantmill.tasks.faults import ServiceError, explaining_faults, watch_size_limit

_HYDRA_CONFIG_FLAGS = ("--config-path", "--config-dir", "--config-name", "-cp", "-cd", "-cn")


def run_command(words: list[str]) -> int:
    watch_size_limit()
    with terminal.showing_log():
        try:
            with explaining_faults():
                return _dispatch(words)
        except InputError as error:
            terminal.show_error(str(error))
            return 2
        except ServiceError as error:
            terminal.show_error(str(error))
        except KeyboardInterrupt:
            terminal.show_error(INTERRUPTED)
        except BrokenPipeError:
            terminal.discard_output()
        except Exception:
            traceback.print_exc()
    return 1


def _dispatch(words: list[str]) -> int:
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
    parser.add_argument("--objective")
    parser.add_argument("--pool")
    options, rest = parser.split(words)
    if not options.multirun and (options.objective or options.pool):
        raise InputError("--objective and --pool are for sweeps. Add -m, or place one stage: placement.train=POOL.")
    overrides = to_overrides(rest, options.multirun)
    with hydra_session(overrides, options.config):
        given = given_keys(overrides, options.config)
        if options.multirun:
            return run_sweep(overrides, given, options.objective, options.pool)
        settings = compose_settings(overrides)
        warn_of_unused(given, [settings])
        return run_once(settings)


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
    return serve_ui(parser.only_options(words).port)


def _deploy(words: list[str]) -> int:
    parser = _Parser()
    parser.add_argument("--config", type=Path)
    parser.add_argument("--pool", default="cpu")
    parser.add_argument("--timezone")
    schedule = parser.add_mutually_exclusive_group()
    schedule.add_argument("--cron")
    schedule.add_argument("--interval", type=float)
    options, rest = parser.split(words)
    name = rest.pop(0) if rest and "=" not in rest[0] else None
    overrides = to_overrides(rest, multirun=False)
    with hydra_session(overrides, options.config):
        settings = compose_settings(overrides)
    if (name := name or settings.model.name) is None:
        raise InputError("Name the deployment, as in: quantmill deploy nightly --cron '0 3 * * *' --config FILE")
    warn_of_unused(given_keys(overrides, options.config), [settings])
    print(deploy(name, settings, options.pool, options.cron, options.timezone, options.interval), flush=True)
    return 0


def _compare(words: list[str]) -> int:
    parser = _Parser()
    parser.add_argument("--format", choices=FORMATS, default="table")
    options, names = parser.split(words)
    compare(names, options.format)
    return 0


def _cache(words: list[str]) -> int:
    parser = _Parser()
    parser.add_argument("--older-than")
    parser.add_argument("--max-size")
    options = parser.only_options(words)
    show_cache(options.older_than, options.max_size)
    return 0


def _log(words: list[str]) -> int:
    _Parser().only_options(words)
    return log_unlogged()


_COMMANDS: dict[str, Callable[[list[str]], int]] = {
    "inspect": _inspect,
    "compare": _compare,
    "ui": _ui,
    "deploy": _deploy,
    "cache": _cache,
    "log": _log,
}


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

    def only_options(self, words: list[str]) -> argparse.Namespace:
        options, rest = self.split(words)
        if rest:
            self.error(f"this command does not take '{rest[0]}'")
        return options

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See quantmill --help.")
