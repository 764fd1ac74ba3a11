"""The settings that choose an observer and a refinement: a built-in one by name, or the user's own by `_target_`."""

import inspect
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from quantmill.errors import InputError, require_choice
from quantmill.plugins import Registry, blamed_on, resolve

OBSERVERS: Registry[Callable[..., Any]] = Registry("calibration", "quantmill.stages.calibration")
REFINEMENTS: Registry[Callable[..., Any]] = Registry("refine", "quantmill.stages.refine")
REGISTRIES = {"calibration": OBSERVERS, "refine": REFINEMENTS}
CUSTOM = "custom"  # The method of a section that has a `_target_`.


@dataclass(frozen=True)
class MethodSettings:
    method: str = "auto"
    _target_: str | None = field(default=None, kw_only=True)
    arguments: dict[str, Any] = field(default_factory=dict, kw_only=True)  # Configs hold them beside `_target_`.

    def _check_method(self, key: str, modes: list[str]) -> None:
        method = REGISTRIES[key].canonical(self.method) if self._target_ is None else CUSTOM
        if self._target_ is None:
            require_choice(f"{key}.method", method, [*modes, *REGISTRIES[key].names()])
        elif not re.fullmatch(r"\w+(\.\w+)+", self._target_):
            raise InputError(f"{key}._target_ cannot be '{self._target_}'. Give a dotted path, as in my_module.name.")
        object.__setattr__(self, "method", method)

    def instantiate(self, key: str, name: str, **offered: Any) -> Callable[..., Any]:
        """Return the method `name` with its arguments, and with each of `offered` that it has a parameter for."""
        method = resolve(f"{key}._target_", self._target_) if self._target_ else REGISTRIES[key][name]
        with blamed_on(f"{key}._target_={self._target_}"):
            parameters = inspect.signature(method).parameters
            arguments = {setting: value for setting, value in offered.items() if setting in parameters} | self.arguments
            return method(**arguments) if isinstance(method, type) else partial(method, **arguments)


@dataclass(frozen=True)
class CalibrationSettings(MethodSettings):
    percentile: float = 99.99

    def __post_init__(self) -> None:
        self._check_method("calibration", ["auto", "dynamic"])
        if not 50 < self.percentile <= 100:
            raise InputError(f"calibration.percentile is {self.percentile}. Give a number above 50, up to 100.")


@dataclass(frozen=True)
class RefineSettings(MethodSettings):
    reconstruct: bool = True  # Whether auto tries reconstruction, its slowest step, on weights under 8 bits.

    def __post_init__(self) -> None:
        self._check_method("refine", ["auto", "none"])


def with_arguments_inline(items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """A `dict_factory` for `dataclasses.asdict`, which gives the sections as the user writes them."""
    section = dict(items)
    arguments = section.pop("arguments", {})
    return section | arguments
