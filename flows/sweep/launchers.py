"""Hands batches of trials to the launcher that `hydra/launcher` chooses."""

import dataclasses
import importlib.util
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from hydra.core.plugins import Plugins
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf

from quantmill.errors import InputError, first_line
from quantmill.flows.config.arguments import as_text, first_values
from quantmill.flows.config.composition import compose_config
from quantmill.flows.config.errors import as_input_error, missing_extra
from quantmill.flows.config.hydra_arguments import is_for_hydra
from quantmill.flows.config.hydra_schemas import RayLauncher
from quantmill.flows.config.jobs import hydra_context, removing_if_empty
from quantmill.flows.config.primary import PRIMARY
from quantmill.flows.sweep.plan import Trial
from quantmill.flows.sweep.trials import Outcome, TrialRunner
from quantmill.tasks.faults import ServiceError

Launch = Callable[[Mapping[int, Trial]], dict[int, Outcome]]  # Both by the trials' numbers.

_SERVERS = ("PREFECT_API_URL", "MLFLOW_TRACKING_URI")


def require_launcher(hydra: DictConfig) -> None:
    launcher = hydra.launcher
    if _is_ray(hydra) and not importlib.util.find_spec("prefect_ray"):
        raise missing_extra("ray", "ray")
    with as_input_error():
        if launcher.get("n_jobs") == 0:
            raise InputError("hydra.launcher.n_jobs is 0. Give a whole number above 0, or -1 for one a core.")
        is_remote = ray_address(hydra) != "local" if _is_ray(hydra) else "Slurm" in launcher.get("_target_", "")
    if is_remote and not all(map(os.environ.get, _SERVERS)):
        raise InputError(
            f"Trials on a cluster need Prefect and MLflow servers that it can reach. Set {' and '.join(_SERVERS)}."
        )


def ray_address(hydra: DictConfig) -> str:
    return hydra.launcher.ray.init.get("address") or os.environ.get("RAY_ADDRESS") or "local"


@contextmanager
def launching(overrides: Sequence[str], root: Path, runner: TrialRunner) -> Iterator[Launch]:
    """Use it inside the sweep's flow."""
    from quantmill.flows.sweep.flow import require_running

    config = compose_config([*first_values(overrides), f"hydra.sweep.dir={as_text(str(root))}"])
    config.hydra.mode = RunMode.MULTIRUN
    context = hydra_context(config)
    with ExitStack() as stack:
        stack.enter_context(removing_if_empty([root]))
        start: Callable[..., list[Outcome]] = _with_plugin
        if _is_ray(config.hydra):
            from quantmill.flows.sweep.ray_launcher import ray_cluster

            start = stack.enter_context(ray_cluster(config.hydra.launcher.ray, ray_address(config.hydra)))

        def launch(trials: Mapping[int, Trial]) -> dict[int, Outcome]:
            first, jobs = min(trials, default=0), list(map(_job_overrides, trials.values()))
            task = dataclasses.replace(runner, jobs=dict(enumerate(trials.items(), first)))
            with removing_if_empty(Path(trial.settings.output_dir) for trial in trials.values()):
                outcomes = start(context, config, task, jobs, first) if trials else []
            require_running(runner.flow_run)  # Trials elsewhere may have seen a cancellation first.
            return dict(zip(trials, outcomes, strict=True))

        context.callbacks.on_multirun_start(config=config, config_name=PRIMARY)
        yield launch
        context.callbacks.on_multirun_end(config=config, config_name=PRIMARY)


def _is_ray(hydra: DictConfig) -> bool:
    return OmegaConf.get_type(hydra.launcher) is RayLauncher


def _job_overrides(trial: Trial) -> list[str]:
    folder = [f"hydra.sweep.dir={as_text(str(trial.root))}", f"hydra.sweep.subdir={as_text(trial.name)}"]
    return [*(word for word in trial.overrides if not is_for_hydra(word)), *folder]


def _with_plugin(
    context: HydraContext, config: DictConfig, task: TrialRunner, jobs: list[list[str]], first: int
) -> list[Outcome]:
    with as_input_error("hydra/launcher cannot be set up"):
        launcher = Plugins.instance().instantiate_launcher(context, task, config)
    try:
        return [job.return_value for job in launcher.launch(jobs, first)]
    except Exception as error:  # A trial raises none, so this is the launcher's.
        raise ServiceError(
            f"The launcher failed, or lost a trial's process: {first_line(error)}. Check its limits on time and "
            "memory. The same command goes on from the finished stages."
        ) from error
