"""One module for each runtime. Other code asks `backend_of(target)`, and never which runtime it is."""

from quantmill.backends.base import Backend, Kernel
from quantmill.data import Samples
from quantmill.errors import InputError
from quantmill.output_ownership import is_in_subfolder
from quantmill.plugins import resolve
from quantmill.settings.target import BACKENDS, Target

__all__ = ["Backend", "Kernel", "backend_of"]


def backend_of(target: Target, samples: Samples | None = None) -> Backend:
    path = target.backend_path()
    found = BACKENDS[target.runtime] if path is None else resolve("target.runtime", path)
    if not (isinstance(found, type) and issubclass(found, Backend)):
        raise InputError(f"target.runtime is {target.runtime}, which is no subclass of quantmill.Backend. Name one.")
    if not found.has_dynamic_scales and any(rule.dynamic for rule in target.rules):
        raise InputError(f"target.runtime={target.runtime} has no dynamic scales. Take dynamic off the target's rules.")
    backend = found(target)
    backend.samples = samples
    if not all(map(is_in_subfolder, backend.files)):
        raise InputError(f"{found.__name__}.files is {backend.files!r}. Give a tuple of names such as 'folder/name'.")
    return backend
