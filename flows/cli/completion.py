"""Tab completion, through Hydra's shell scripts. Its own answers know neither our commands nor the user's folders."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.plugins.completion_plugin import CompletionPlugin
from omegaconf import OmegaConf

from quantmill.errors import InputError, require_choice
from quantmill.flows.cli.parser import Parser, config_sources
from quantmill.flows.config.arguments import GROUPS, PATH_KEYS, key_of, setting_names
from quantmill.flows.config.composition import composing
from quantmill.flows.config.hydra_arguments import SEARCH_PATH
from quantmill.flows.config.primary import PRIMARY
from quantmill.flows.config.session import current_session, hydra_session
from quantmill.settings.unused import dotted_keys

COMPLETION_HELP = 'Tab completion: eval "$(quantmill -sc install=bash)", or quantmill -sc install=fish | source'
_HYDRA_GROUPS = ("hydra/launcher", "hydra/sweeper", "hydra/sweeper/sampler")


def shell_completion(words: list[str], parser: Parser, commands: Iterable[str]) -> int:
    action, _, shell = words[0].partition("=") if len(words) == 1 else ("", "", "")
    if action not in ("install", "uninstall", "query"):
        raise InputError(f"--shell-completion takes install=SHELL or uninstall=SHELL. {COMPLETION_HELP}")
    with hydra_session([], None):
        found = Plugins.instance().discover(CompletionPlugin)
        plugins = {plugin.provides(): plugin for plugin in found if issubclass(plugin, CompletionPlugin)}
        require_choice("The shell", shell, plugins)
        if action != "query":
            getattr(plugins[shell](GlobalHydra.instance().config_loader()), action)()
            return 0
    line = os.environ.get("COMP_LINE", "")
    point = os.environ.get("COMP_POINT", "")
    *before, word = re.split(r"\s+", line[: int(point)] if point.isdecimal() else line)
    matches: set[str] = set()
    with suppress(InputError):  # A line that is being typed may well be wrong.
        matches.update(name for name in _candidates(before[1:], word, parser, commands) if name.startswith(word))
    # The script has the shell expand each match, and a file's name may hold anything.
    print("\n".join(sorted(name for name in matches if re.fullmatch(r"[\w./+=@-]+", name))))
    return 0


def _candidates(before: list[str], word: str, parser: Parser, commands: Iterable[str]) -> Iterator[str]:
    written, equals, value = word.partition("=")
    if word.startswith("-"):
        yield from parser.flags()
        return
    if key_of(word) in PATH_KEYS and equals:
        found = glob.glob(f"{glob.escape(value)}*")  # noqa: PTH207 (pathlib would drop a leading ./)
        yield from (f"{written}={name}{'/' * Path(name).is_dir()}" for name in found)
        return
    if before and before[-1] in ("--config", "--config-dir", "-cd", "--config-path", "-cp"):
        return  # The shell then offers files.
    yield from () if before else commands
    options, rest = parser.parse_known_args(
        before[:-1] if (names_config := before[-1:] in (["-cn"], ["--config-name"])) else before
    )
    choices = [other for other in rest if key_of(other) in (SEARCH_PATH, "experiment", *_HYDRA_GROUPS)]
    with composing(choices, config_sources(options), multirun=True) as job:
        path, loader = current_session().path, GlobalHydra.instance().config_loader()
        if names_config:
            yield from path.own_configs()
        elif equals and key_of(word) in _HYDRA_GROUPS:
            yield from (f"{written}={name}" for name in loader.get_group_options(key_of(word), config_name=PRIMARY))
        elif equals:
            yield from (f"{written}={name}" for name in path.choices(key_of(word)))
        else:
            hydra = dotted_keys({"hydra": OmegaConf.to_container(job.hydra)})
            sections = {name.rpartition(".")[0] for name in setting_names()}
            keys = [*(setting_names().keys() - sections), *GROUPS, *path.own_groups(), *_HYDRA_GROUPS, *hydra]
            plus = word[: len(word) - len(word.lstrip("+"))]
            # One level at a time: `train.` and not each of its keys.
            yield from (re.sub(rf"^(.{{{len(word)}}}[^.]*\.).*", r"\1", f"{plus}{key}=") for key in keys)
