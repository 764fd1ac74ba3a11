"""A whole sweep: one Prefect flow run and one MLflow run, with a child of each for each trial."""

import dataclasses
import functools
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from omegaconf import DictConfig

from quantmill.credentials import redact
from quantmill.errors import InputError, require_positive
from quantmill.flows.cli.compare import SWEEP_TAG
from quantmill.flows.cli.handlers import services
from quantmill.flows.config.composition import Job
from quantmill.flows.config.hydra_schemas import is_search
from quantmill.flows.sweep.conclusion import conclude
from quantmill.flows.sweep.launchers import launching, require_launcher
from quantmill.flows.sweep.plan import Trial, plan_trials, some_trials, swept_keys
from quantmill.flows.sweep.ranking import Objective
from quantmill.flows.sweep.trials import Outcome, TrialRunner
from quantmill.output_ownership import PARETO_PLOT, require_own
from quantmill.settings import ModelSettings, changed
from quantmill.settings.placement import require_prefect_name
from quantmill.settings.unused import warn_of_unused
from quantmill.tasks.cache import workspaces
from quantmill.tasks.sources import can_move, pinned
from quantmill.tasks.tracking.mlflow_spool import Spool

if TYPE_CHECKING:
    from quantmill.flows.sweep.study import Search
    from quantmill.tasks.tracking.tracker import Tracker


def run_sweep(job: Job, objective: str | None, pool: str | None) -> int:
    """Run every trial, also after one has failed, and return the exit code of the worst."""
    objectives, search = Objective.parse(objective) if objective is not None else [], None
    if pool is not None:
        require_prefect_name("--pool", pool)
    require_launcher(job.hydra)
    if is_search(job.hydra):
        from quantmill.flows.sweep.study import Search

        search = Search(job.overrides, job.hydra, objectives)
        trials, objectives = some_trials(job.overrides), search.objectives
    else:
        _require_grid(job.hydra)
        trials = plan_trials(job.overrides)
    given = (key for key in job.given() if not (pool and key == "placement.wait_seconds"))
    warn_of_unused(given, [trial.settings for trial in trials])
    require_own(trials[0].root, [PARETO_PLOT])
    trials = trials[:1] if search else trials
    with services([trial.settings for trial in trials], pool):
        from quantmill.flows.sweep.flow import run_as_flow

        arguments, pin = [redact(override.lstrip("+")) for override in job.overrides], _pinning()
        trials = list(map(pin, trials))
        if search:
            search.open(trials[0].settings)
        outcomes = run_as_flow(
            arguments, functools.partial(_sweep, job, arguments, trials, search, objectives, pool, pin)
        )
    return next((code for code in (1, 2, 3) if any(outcome.code == code for outcome in outcomes)), 0)


def _sweep(
    job: Job,
    arguments: list[str],
    trials: list[Trial],
    search: "Search | None",
    objectives: list[Objective],
    pool: str | None,
    pin: Callable[[Trial], Trial],
) -> list[Outcome]:
    from quantmill.flows.sweep.flow import parent_context
    from quantmill.tasks.tracking.flow_run import link_runs
    from quantmill.tasks.tracking.tracker import tracked_run

    own, root = trials[0].settings.run, trials[0].root
    name = own.name or " ".join(["sweep", *swept_keys(job.overrides)])
    tags = {**own.tag_texts(), SWEEP_TAG: "optuna" if search else "grid"}
    with workspaces.workspace() as workspace, tracked_run(name, workspace, tags) as tracker:
        link_runs(tracker)
        tracker.tag({"arguments": shlex.join(arguments), "study": search.name if search else None})
        tracker.flush()
        runner = TrialRunner(tracker.run_id, parent_context(), objectives, pool, None if search else len(trials))
        with _ending_children(tracker), launching(job.overrides, root, runner) as launch:
            if search:
                outcomes = search.run(launch, pin)
            else:
                numbered, size = list(enumerate(trials)), job.hydra.sweeper.max_batch_size or len(trials)
                with _fanned_out(runner, trials if pool else []):
                    batches = (dict(numbered[start : start + size]) for start in range(0, len(trials), size))
                    outcomes = [outcome for batch in batches for outcome in launch(batch).values()]
            conclude(outcomes, search.earlier if search else [], objectives, root, tracker)
    return outcomes


def _require_grid(hydra: DictConfig) -> None:
    if not str(hydra.sweeper.get("_target_")).endswith(".BasicSweeper"):
        raise InputError(f"hydra/sweeper cannot be '{hydra.runtime.choices['hydra/sweeper']}'. Use basic or optuna.")
    if hydra.sweeper.max_batch_size is not None:
        require_positive("hydra.sweeper.max_batch_size", hydra.sweeper.max_batch_size)


def _pinning() -> Callable[[Trial], Trial]:
    """Resolve each source once, so that an alias which moves in mid-sweep does not split the trials."""
    sources: dict[str, ModelSettings] = {}

    def pin(trial: Trial) -> Trial:
        if not can_move(path := trial.settings.model.path or ""):
            return trial
        source = sources[path] = sources.get(path) or pinned(trial.settings).model
        model = dataclasses.replace(trial.settings.model, path=source.path, pin=source.pin)
        return dataclasses.replace(trial, settings=changed(trial.settings, model=model))

    return pin


@contextmanager
def _ending_children(tracker: "Tracker") -> Iterator[None]:
    """A launcher that stops kills its processes, which then cannot tell MLflow."""
    try:
        yield
    except BaseException:
        with suppress(Exception):
            running = f"tags.mlflow.parentRunId = '{tracker.run_id}' and attributes.status = 'RUNNING'"
            for run in tracker.client.search_runs([tracker.experiment], running):
                tracker.client.set_terminated(run.info.run_id, "KILLED")
        raise


@contextmanager
def _fanned_out(trial_runner: TrialRunner, trials: Sequence[Trial]) -> Iterator[None]:
    """Queue all trials on the pool at once. Each is then collected in turn, and finds its stages in the store."""
    from quantmill.tasks.runner import CachedRunner
    from quantmill.tasks.workers import pools
    from quantmill.tasks.workers.placement import Placement

    finished = False
    try:
        for trial in trials:
            with workspaces.workspace() as workspace, suppress(InputError):  # The trial will meet it, and record it.
                placement = Placement(trial_runner.placed(trial.settings))
                runner = CachedRunner(placement, workspace, Spool(), trial_runner.by(trial.name), trial_runner.sweep)
                trial_runner.submitted[trial.name] = runner.submit(placement.stages[0])
        yield
        finished = True
    finally:
        for run in trial_runner.submitted.values():
            pools.cancel(run, if_begun=not finished)
