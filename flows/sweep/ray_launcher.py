"""`hydra/launcher=ray`, on Prefect's Ray task runner. Hydra's plugin needs an older cloudpickle than Prefect does."""

import logging
import os
import secrets
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from hydra.core.utils import env_override, run_job, setup_globals
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf
from prefect import Task
from prefect.cache_policies import NO_CACHE

from quantmill.errors import InputError, first_line
from quantmill.flows.sweep.trials import Outcome, TrialRunner
from quantmill.tasks.faults import private_api

# The nodes of a cluster do not inherit the command's environment.
_FORWARDED = ("PREFECT_API_URL", "MLFLOW_TRACKING_URI", "MLFLOW_EXPERIMENT_NAME", "QUANTMILL_STORE")
# Ray reads these as it is imported. The second keeps a cluster on the loopback interface, on Linux too.
_LOCAL = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@contextmanager
def ray_cluster(options: DictConfig, address: str) -> Iterator[Callable[..., list[Outcome]]]:
    """Join the cluster at `address`, or start a "local" one that ends with the sweep. Yield what launches a batch."""
    plain: Any = OmegaConf.to_container(options, resolve=True)
    init = {"logging_level": logging.ERROR, "include_dashboard": False} | plain["init"] | {"address": address}
    with ExitStack() as stack:
        stack.enter_context(env_override({"RAY_DEDUP_LOGS": "0"} | (_local_variables() if address == "local" else {})))
        from prefect_ray import RayTaskRunner
        from prefect_ray.context import remote_options

        if not init["include_dashboard"]:
            stack.enter_context(_without_api_server())
        on_sigterm = signal.getsignal(signal.SIGTERM)
        with _refusing("init"):
            runner = stack.enter_context(RayTaskRunner(init_kwargs=init))
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own handler would exit without a word.
        stack.enter_context(remote_options(**plain["remote"]))
        if address == "local":
            _require_resources(plain["remote"])

        def launch(
            context: HydraContext, config: DictConfig, task: TrialRunner, jobs: list[list[str]], first: int
        ) -> list[Outcome]:
            environment, futures = {name: os.environ[name] for name in _FORWARDED if name in os.environ}, {}
            for number, overrides in enumerate(jobs, first):
                job = context.config_loader.load_sweep_config(config, overrides)
                job.hydra.job.num = job.hydra.job.id = number
                work = Task(_job(context, job, task, environment), name="trial", cache_policy=NO_CACHE)
                with _refusing("remote"):
                    futures[number] = runner.submit(work, {})
            return [_outcome(task.jobs[number][1].name, future) for number, future in futures.items()]

        yield launch


def _local_variables() -> dict[str, str]:
    """A token for this cluster alone. Ray would otherwise leave one in the user's home, and print that."""
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    return _LOCAL | ({} if any(name.startswith("RAY_AUTH_") for name in os.environ) else token)


def _job(context: HydraContext, config: DictConfig, task: TrialRunner, variables: dict[str, str]) -> Callable[[], Any]:
    """A closure, since Prefect would search parameters for futures, resolving the config as it went."""

    def trial() -> Outcome:
        setup_globals()
        with env_override(variables):
            return run_job(task, config, "hydra.sweep.dir", "hydra.sweep.subdir", context, False).return_value

    return trial


def _outcome(name: str, future: Any) -> Outcome:
    try:
        return future.result()
    except Exception as error:
        return Outcome(name, 1, error=f"Ray lost the trial: {first_line(error)}.")


def _require_resources(remote: dict[str, Any]) -> None:
    """A local cluster never grows, and Ray would wait for ever."""
    import ray

    asked = {"CPU": remote.get("num_cpus"), "GPU": remote.get("num_gpus"), **(remote.get("resources") or {})}
    for name, amount in asked.items():
        if isinstance(amount, int | float) and amount > (there := ray.cluster_resources().get(name, 0)):
            raise InputError(
                f"hydra.launcher.ray.remote asks for {amount:g} {name} a trial, and this host has {there:g}. Ask for "
                "less, or give a cluster as hydra.launcher.ray.init.address."
            )


@contextmanager
def _without_api_server() -> Iterator[None]:
    """With no dashboard it serves only usage statistics. Even with those off, it queries clouds' metadata services."""
    with ExitStack() as stack:
        with private_api("ray", "keep a local cluster off the network"):
            stack.enter_context(mock.patch("ray._private.node.Node.start_api_server"))
        yield


@contextmanager
def _refusing(section: str) -> Iterator[None]:
    try:
        yield
    except (ConnectionError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"Ray cannot go on: {first_line(error)}. Check hydra.launcher.ray.{section}.") from error
