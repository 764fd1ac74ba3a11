"""Running work as a Hydra job, so that `hydra.callbacks`, `hydra.job` and `hydra.output_subdir` apply to it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from hydra.core.global_hydra import GlobalHydra
from hydra.core.utils import run_job
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig

from quantmill.flows.config.arguments import as_text
from quantmill.flows.config.composition import compose_config
from quantmill.flows.config.errors import as_input_error
from quantmill.flows.config.primary import PRIMARY
from quantmill.tasks.faults import private_api

Value = TypeVar("Value")


def hydra_context(config: DictConfig) -> HydraContext:
    with private_api("hydra-core", "call hydra.callbacks"):
        from hydra._internal.callbacks import Callbacks

    with as_input_error("hydra.callbacks cannot be set up"):
        return HydraContext(GlobalHydra.instance().config_loader(), Callbacks(config))


def run_as_job(overrides: list[str], folder: str, work: Callable[[], Value]) -> Value:
    config = compose_config([*overrides, f"hydra.run.dir={as_text(folder)}"])
    config.hydra.mode = RunMode.RUN
    context, errors = hydra_context(config), []

    def task(_: DictConfig) -> Value:
        try:
            return work()
        except Exception as error:
            errors.append(error)  # Hydra would print a line of its own as it handed the error back.
            raise

    context.callbacks.on_run_start(config=config, config_name=PRIMARY)
    with removing_if_empty([Path(folder)]):
        job = run_job(task, config, "hydra.run.dir", None, context, configure_logging=False)
    context.callbacks.on_run_end(config=config, config_name=PRIMARY, job_return=job)
    if errors:
        raise errors[0]
    return job.return_value


@contextmanager
def removing_if_empty(folders: Iterable[Path]) -> Iterator[None]:
    """Hydra makes a job's folder before the work, and a run that fails should leave nothing."""
    new = {path for folder in folders for path in (folder, *folder.parents) if not path.exists()}
    try:
        yield
    finally:
        for path in sorted(new, reverse=True):
            with suppress(OSError):
                path.rmdir()
