"""Hydra's search path, with the user's folders first. Hydra itself would let a packaged file hide theirs."""

import importlib.resources
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from quantmill import conf
from quantmill.errors import InputError
from quantmill.settings import choice_names
from quantmill.settings.yaml_file import read_yaml

PACKAGED = Path(conf.__file__).parent


@dataclass(frozen=True)
class SearchPath:
    folders: tuple[Path, ...] = ()  # The user's.

    def extended(self, entries: Any, what: str) -> Self:
        """`entries` are folders, `file://` folders or `pkg://` packages. `what` names them in messages."""
        if not isinstance(entries, list | tuple) or not all(isinstance(entry, str) for entry in entries):
            raise InputError(f"{what} cannot be {entries!r}. Give a list of folders, as in [conf,pkg://team.conf].")
        return type(self)((*self.folders, *(_folder(entry, what) for entry in entries)))

    def urls(self) -> list[str]:
        return [*(f"file://{folder}" for folder in self.folders), f"pkg://{conf.__name__}"]

    def own_file(self, name: str) -> Path | None:
        return _first_file(self.folders, name)

    def own_configs(self) -> list[str]:
        return sorted({file.stem for folder in self.folders for file in folder.glob("*.yaml")})

    def own_groups(self) -> list[str]:
        return sorted({file.parent.name for folder in self.folders for file in folder.glob("*/*.yaml")} - {"hydra"})

    def choices(self, group: str) -> list[str]:
        """Return nothing if `group` is no config group."""
        if not re.fullmatch(r"[\w-]+(/[\w-]+)*", group):
            return []
        files = (file.relative_to(root / group) for root in self.folders for file in (root / group).rglob("*.yaml"))
        return sorted({*(file.with_suffix("").as_posix() for file in files), *choice_names(group)})

    def groups_chosen_by(self, name: str, seen: tuple[str, ...] = ()) -> set[str]:
        """Return the groups that the config `name`, such as an experiment, overrides in its defaults list."""
        file = _first_file((*self.folders, PACKAGED), name)
        if name in seen:
            raise InputError(f"{file} includes itself through its defaults list. Give it a name of its own.")
        content = read_yaml(file, str(file)) if file else None
        entries = content.get("defaults") if isinstance(content, dict) else None
        groups: set[str] = set()
        for entry in entries if isinstance(entries, list) else ():
            if isinstance(entry, dict):
                groups |= {str(key).removeprefix("override /") for key in entry}
            elif isinstance(entry, str):
                groups |= self.groups_chosen_by((Path(name).parent / entry).as_posix().lstrip("/"), (*seen, name))
        return groups


def _first_file(folders: Iterable[Path], name: str) -> Path | None:
    files = (folder / f"{name.removesuffix('.yaml')}.yaml" for folder in folders)
    return next((file for file in files if file.is_file()), None)


def _folder(entry: str, what: str) -> Path:
    try:
        if entry.startswith("pkg://"):
            # A package without __init__.py is no Path, but what lies in it is.
            package = importlib.resources.files(entry.removeprefix("pkg://").strip("/").replace("/", "."))
            folder = Path(str(package / "any")).parent
        else:
            folder = Path(entry.removeprefix("file://")).expanduser().absolute()
        if folder.is_dir():
            return folder
    except (ImportError, OSError, RuntimeError, TypeError, ValueError):
        pass
    raise InputError(f"{what} names {entry}, which is neither a folder nor an installed package. Check the path.")
