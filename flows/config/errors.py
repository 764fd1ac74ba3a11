"""Hydra's and OmegaConf's errors, each as one message."""

from collections.abc import Iterator
from contextlib import contextmanager

import yaml
from hydra.errors import HydraException, MissingConfigException
from omegaconf.errors import OmegaConfBaseException

from quantmill.errors import InputError, suggest
from quantmill.flows.config.hydra_schemas import OPTUNA


def missing_extra(launcher: str, extra: str) -> InputError:
    return InputError(
        f"hydra/launcher={launcher} needs quantmill's {extra} extra. In quantmill's folder, run: "
        f"pip install -c constraints.txt '.[{extra}]'"
    )


@contextmanager
def as_input_error(what: str = "The settings cannot be put together") -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, OSError, ValueError) as error:
        raise _known_mistake(error) or InputError(f"{what}: {_causes(error)}. See quantmill --help.") from error


def _known_mistake(error: Exception) -> InputError | None:
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.rpartition("/")
        if group == "hydra/launcher" and name in ("submitit_local", "submitit_slurm"):
            return missing_extra(name, "submitit")
        if group and error.options:
            return InputError(f"{group} cannot be '{name}'. {suggest(name, error.options)}")
    if "Could not override 'hydra/sweeper/sampler'" in str(error):
        return InputError(f"hydra/sweeper/sampler needs {OPTUNA}. Add it.")
    return None


def _causes(error: Exception) -> str:
    """Hydra gives its remedy on a line of its own, and OmegaConf the key."""
    causes = []
    for part in filter(None, (error, error.__cause__)):
        first, *rest = [line.strip().rstrip(".") for line in str(part).strip().splitlines()] or [""]
        more = [line for line in rest if first.endswith(":") or line.startswith(("To ", "Did you"))][:1]
        causes += [(" " if first.endswith(":") else ". ").join([first, *more])] if first else []
    mark = getattr(error, "problem_mark", None)
    return ": ".join(dict.fromkeys(causes)) + (f", at line {mark.line + 1} of {mark.name}" if mark else "")
