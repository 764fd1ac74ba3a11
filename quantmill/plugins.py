"""Functions and classes that the user names by dotted path."""

import functools
import importlib
import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from quantmill.errors import InputError
from quantmill.storage import file_digest, json_digest


@contextmanager
def blamed_on(what: str) -> Iterator[None]:
    """Report a failure of the user's code as bad input, with the place where it happened."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        frame = inspect.trace(0)[-1]
        raise InputError(
            f"{what} failed with {type(error).__name__}: {error} ({frame.filename}, line {frame.lineno}). "
            "Fix the code or its arguments."
        ) from error


def resolve(key: str, dotted_path: str) -> Callable[..., Any]:
    """Import `module.name`. The working folder is searched last, since a console script leaves it off the path."""
    folder = str(Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)
    importlib.invalidate_caches()
    with blamed_on(f"Importing {key}={dotted_path}"):
        try:
            found = pkgutil.resolve_name(dotted_path)
        except (ImportError, AttributeError) as error:
            raise InputError(
                f"{key} is {dotted_path}, which cannot be imported: {error}. "
                "Check the name, and put the module in the working folder or on PYTHONPATH."
            ) from error
    if not callable(found):
        raise InputError(f"{key} is {dotted_path}, which is neither a function nor a class. Name one.")
    return found


def code_digest(key: str, dotted_path: str) -> str:
    """Return a hash of the name, and of the file that defines it."""
    return _digest_on_import(dotted_path, resolve(key, dotted_path))


def code_digests(settings: Any, key: str = "") -> list[str]:
    """Return a hash of the code behind each `_target_` in `settings`, which are plain data."""
    if not isinstance(settings, Mapping):
        return []
    own = [code_digest(f"{key}_target_", path)] if (path := settings.get("_target_")) else []
    return own + [item for name, value in settings.items() for item in code_digests(value, f"{key}{name}.")]


@functools.cache
def _digest_on_import(dotted_path: str, imported: Callable[..., Any]) -> str:
    """Hashed once: the process goes on running that code however the file is edited."""
    file = getattr(inspect.getmodule(inspect.unwrap(imported)), "__file__", None)
    return json_digest([dotted_path, file_digest(Path(file)) if file and Path(file).is_file() else None])


def call_loader(loader: Mapping[str, Any], path: str | None) -> Any:
    arguments = {name: value for name, value in loader.items() if name != "_target_"}
    with blamed_on(f"The loader {loader['_target_']}"):
        return resolve("data.loader._target_", loader["_target_"])(*([] if path is None else [path]), **arguments)
