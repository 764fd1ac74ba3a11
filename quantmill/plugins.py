"""The one way in for methods: built-in ones by name, and the user's own by dotted path or as Python objects."""

import ast
import functools
import importlib
import inspect
import pkgutil
import re
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

from quantmill.errors import InputError, require_choice
from quantmill.storage import file_digest, json_digest

Method = TypeVar("Method")
Registered = TypeVar("Registered")

_STARTED = time.time()
_OBJECT_PREFIX = "python_object."
_objects: dict[str, Callable[..., Any]] = {}  # Those that cannot be imported, by the name that `name_of` gave them.
_digests: dict[tuple[str, int], tuple[str, Any]] = {}  # Each with its object, so that no other takes that id.


class Registry(Generic[Method]):
    """The built-in methods of one kind: whatever a file in `package` decorates with `@....register("name")`.

    The names are read from the source files, so checking a setting imports none of them. A package has one registry.
    """

    def __init__(self, key: str, package: str) -> None:
        self._key, self._package = key, package
        self._methods: dict[str, Any] = {}
        self._traits: dict[str, dict[str, Any]] = {}

    def register(self, name: str, *aliases: str, **traits: Any) -> Callable[[Registered], Registered]:
        """Return a decorator for a top-level function or class. Write the name and its aliases as string literals."""

        def decorate(method: Registered) -> Registered:
            self._methods[name], self._traits[name] = method, traits
            return method

        return decorate

    def names(self, aliases: bool = True) -> list[str]:
        return [given for given, (name, _) in self._declared.items() if aliases or given == name]

    def canonical(self, name: str) -> str:
        """Return the name that an alias stands for, and any other text as it is."""
        return self._declared[name][0] if name in self._declared else name

    def __getitem__(self, name: str) -> Method:
        return self._methods[self._imported(name)]

    def traits(self, name: str) -> dict[str, Any]:
        """Return the keywords that the method was registered with."""
        return self._traits[self._imported(name)]

    def in_order(self) -> list[str]:
        """Return the names of the methods that were registered with an `order`, sorted by it."""
        orders = {name: self.traits(name).get("order") for name in self.names(aliases=False)}
        return [name for _, name in sorted((order, name) for name, order in orders.items() if order is not None)]

    def _imported(self, given: str) -> str:
        require_choice(self._key, given, self._declared)
        name, module = self._declared[given]
        importlib.import_module(module)
        return name

    @functools.cached_property
    def _declared(self) -> dict[str, tuple[str, str]]:
        """The canonical name and the module, by name or alias."""
        declared: dict[str, tuple[str, str]] = {}
        for file in sorted(Path(__file__).parent.joinpath(*self._package.split(".")[1:]).glob("[!.]*.py")):
            for names in _registrations(file):
                if taken := declared.keys() & names:
                    raise ValueError(f"{file} registers {min(taken)}, which is taken. Choose another name.")
                declared |= dict.fromkeys(names, (names[0], f"{self._package}.{file.stem}"))
        return declared


def _registrations(file: Path) -> Iterator[list[str]]:
    source = file.read_text(encoding="utf-8")
    for definition in ast.parse(source).body if ".register(" in source else ():
        for decorator in getattr(definition, "decorator_list", ()):
            if isinstance(decorator, ast.Call) and getattr(decorator.func, "attr", None) == "register":
                yield [ast.literal_eval(argument) for argument in decorator.args]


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


def name_of(plugin: Callable[..., Any]) -> str:
    """Return a dotted path for `resolve`. That of a lambda, closure or instance holds in this process only."""
    module, name = getattr(plugin, "__module__", None) or "", getattr(plugin, "__qualname__", type(plugin).__name__)
    with suppress(KeyError, AttributeError):
        if module != "__main__" and functools.reduce(getattr, name.split("."), sys.modules[module]) is plugin:
            return f"{module}.{name}"
    short_name = re.sub(r"\W", "", name.rpartition(".")[2])
    new_path = f"{_OBJECT_PREFIX}{uuid.uuid4().hex[:12]}.{short_name}"
    path = next((path for path, known in list(_objects.items()) if known is plugin), new_path)
    _objects[path] = plugin
    return path


def resolve(key: str, dotted_path: str) -> Callable[..., Any]:
    """Import `module.name`. The working folder is searched last, since a console script leaves it off the path."""
    if dotted_path in _objects:
        return _objects[dotted_path]
    if dotted_path.startswith(_OBJECT_PREFIX):
        raise InputError(
            f"{key} was given as a Python object ({display_name(dotted_path)}) that only its own process has. "
            f"Pass the object again, or define it at the top level of a module and set {key}=module.name."
        )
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


def display_name(dotted_path: str) -> str:
    return dotted_path.rpartition(".")[2] if dotted_path.startswith(_OBJECT_PREFIX) else dotted_path


def require_importable(key: str, dotted_path: str) -> None:
    if dotted_path.startswith(_OBJECT_PREFIX):
        raise InputError(
            f"{key} was given as a Python object ({display_name(dotted_path)}) that only its own process has. "
            f"Define it at the top level of a module other than the running script, and set {key}=module.name."
        )


def bind(key: str, section: Mapping[str, Any]) -> Callable[..., Any]:
    """Return the `_target_` of `section` with the other entries as its keyword arguments."""
    arguments = {name: value for name, value in section.items() if name != "_target_"}
    return functools.partial(resolve(f"{key}._target_", section["_target_"]), **arguments)


def code_digest(key: str, dotted_path: str) -> str:
    """Return a hash of the name and its source files, or a random one where they may not tell what will run."""
    plugin = resolve(key, dotted_path)
    if dotted_path in _objects:
        return uuid.uuid4().hex  # Its state can be anything, and can change between two calls.
    # Hashed once, as the process goes on running what it imported. That may predate a file written since its start.
    if (dotted_path, id(plugin)) not in _digests:
        files = _source_files(dotted_path, plugin)
        may_be_stale = not files or any(_STARTED <= file.stat().st_mtime <= time.time() for file in files)
        digest = uuid.uuid4().hex if may_be_stale else json_digest([dotted_path, *map(file_digest, files)])
        _digests[dotted_path, id(plugin)] = digest, plugin
    return _digests[dotted_path, id(plugin)][0]


def code_digests(settings: Any, key: str = "") -> list[str]:
    """Return a hash of the code behind each `_target_` in `settings`, which are plain data."""
    if not isinstance(settings, Mapping):
        return []
    own = [code_digest(f"{key}_target_", path)] if (path := settings.get("_target_")) else []
    return own + [item for name, value in settings.items() for item in code_digests(value, f"{key}{name}.")]


def _source_files(dotted_path: str, plugin: Callable[..., Any]) -> list[Path]:
    """Return the files of the module that is named and of the one that defines `plugin`."""
    modules = sys.modules.get(dotted_path.rpartition(".")[0]), inspect.getmodule(inspect.unwrap(plugin))
    names = dict.fromkeys(getattr(module, "__file__", None) for module in modules)
    return [Path(name) for name in names if name and Path(name).is_file()]
