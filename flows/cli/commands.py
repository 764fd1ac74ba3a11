"""The commands and their options. Help and config errors come before anything slow is imported."""

import traceback
from collections.abc import Callable
from importlib.metadata import version

from quantmill.errors import InputError, suggest
from quantmill.flows.cli import terminal
from quantmill.flows.cli.cache import cache_command
from quantmill.flows.cli.compare import compare_command
from quantmill.flows.cli.completion import COMPLETION_HELP, shell_completion
from quantmill.flows.cli.deploy import deploy_command
from quantmill.flows.cli.handlers import inspect_model, log_unlogged, run_once
from quantmill.flows.cli.help import help_text
from quantmill.flows.cli.interrupts import INTERRUPTED
from quantmill.flows.cli.parser import Parser, add_config_options, config_sources
from quantmill.flows.cli.show import INFO, show_config
from quantmill.flows.cli.ui import serve_ui
from quantmill.flows.config.composition import compose_settings, composing
from quantmill.flows.config.hydra_arguments import is_for_sweeps
from quantmill.flows.sweep.run import run_sweep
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
    parser = _run_parser()
    options, rest = parser.split(words)
    if options.shell_completion:
        return shell_completion(rest, parser, _COMMANDS)
    if (options.resolve or options.package) and not options.cfg:
        raise InputError("--resolve and --package say how to show the config. Add --cfg job.")
    shows = options.cfg or options.info or options.hydra_help
    # Showing what a launcher takes needs no -m.
    multirun = options.multirun or (shows and any(map(is_for_sweeps, rest)))
    with composing(rest, config_sources(options), True if multirun else False if options.run else None) as job:
        if shows:
            return show_config(job, options, parser)
        if job.multirun:
            return run_sweep(job, options.objective, options.pool)
        if options.objective or options.pool:
            raise InputError("--objective and --pool are for sweeps. Add -m, or place one stage: placement.train=POOL.")
        return run_once(job.settings(), job.overrides)


def _run_parser() -> Parser:
    """`--hydra-help` lists these."""
    parser = Parser()
    mode, shown = parser.add_mutually_exclusive_group(), parser.add_mutually_exclusive_group()
    mode.add_argument("--multirun", "-m", action="store_true", help="Run a sweep")
    mode.add_argument("--run", "-r", action="store_true", help="Run once, whatever hydra.mode says")
    parser.add_argument("--objective", help="With -m, the names in metrics.json to rank by")
    parser.add_argument("--pool", help="With -m, the Prefect work pool that computes the trials")
    add_config_options(parser)
    shown.add_argument("--cfg", "-c", choices=["job", "hydra", "all"], help="Show the config [job|hydra|all]")
    parser.add_argument("--resolve", action="store_true", help="With --cfg, resolve interpolations")
    parser.add_argument("--package", "-p", help="With --cfg, show only this key")
    shown.add_argument("--info", "-i", nargs="?", const="all", help=f"Show how it is composed [{'|'.join(INFO)}]")
    shown.add_argument("--hydra-help", action="store_true", help="Show this text")
    shown.add_argument("--shell-completion", "-sc", action="store_true", help=COMPLETION_HELP)
    return parser


def _inspect(words: list[str]) -> int:
    parser = Parser()
    add_config_options(parser)
    options, rest = parser.split(words)
    if rest and ("=" not in rest[0] or rest[0].endswith(".onnx")) and not rest[0].startswith("model.path="):
        rest[0] = f"model.path={rest[0]}"
    with composing(rest, config_sources(options)) as job:
        settings = compose_settings(job.overrides)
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
