"""The commands and their options. Help and config errors come before anything slow is imported."""

import traceback
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

from quantmill.errors import InputError, suggest
from quantmill.flows.cli import terminal
from quantmill.flows.cli.cache import cache_command
from quantmill.flows.cli.compare import compare_command
from quantmill.flows.cli.deploy import deploy_command
from quantmill.flows.cli.handlers import inspect_model, log_unlogged, run_once
from quantmill.flows.cli.help import help_text
from quantmill.flows.cli.interrupts import INTERRUPTED
from quantmill.flows.cli.parser import Parser
from quantmill.flows.cli.ui import serve_ui
from quantmill.flows.config.arguments import to_overrides
from quantmill.flows.config.composition import compose_settings, given_keys, hydra_session
from quantmill.flows.sweep.run import run_sweep
from quantmill.settings.unused import warn_of_unused
from quantmill.tasks.environment import DEFAULT_PORT
from quantmill.tasks.faults import ServiceError, explaining_faults, watch_size_limit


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
    parser = Parser()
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
    parser = Parser()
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
    parser = Parser()
    parser.add_argument("--port", type=int, default=DEFAULT_PORT)
    return serve_ui(parser.only_options(words).port)


def _log(words: list[str]) -> int:
    Parser().only_options(words)
    return log_unlogged()


_COMMANDS: dict[str, Callable[[list[str]], int]] = {
    "inspect": _inspect,
    "compare": compare_command,
    "ui": _ui,
    "deploy": deploy_command,
    "cache": cache_command,
    "log": _log,
}
