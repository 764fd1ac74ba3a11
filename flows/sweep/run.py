"""A whole sweep: one MLflow run with a child for each trial, and a ranking at the end."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from quantmill.errors import InputError, suggest
from quantmill.flows.cli import terminal
from quantmill.flows.cli.compare import SWEEP_TAG
from quantmill.flows.cli.handlers import services
from quantmill.flows.config.arguments import OPTUNA
from quantmill.flows.sweep import ranking
from quantmill.flows.sweep.ranking import Objective
from quantmill.flows.sweep.sweeper import Trial, a_possible_trial, plan_trials, some_trials, sweep, swept_keys
from quantmill.flows.sweep.trials import Outcome, TrialRunner
from quantmill.output_ownership import PARETO_PLOT, require_own
from quantmill.settings.placement import require_prefect_name
from quantmill.settings.unused import warn_of_unused
from quantmill.tasks.cache import workspaces
from quantmill.tasks.tracking.mlflow_spool import Spool

if TYPE_CHECKING:
    from quantmill.result import Result


def run_sweep(overrides: Sequence[str], given: Sequence[str], objective: str | None, pool: str | None) -> int:
    """Run every trial, also after one has failed, and return the exit code of the worst."""
    objectives, searching = Objective.parse(objective) if objective is not None else [], OPTUNA in overrides
    if searching and not objectives:
        raise InputError("A search needs something to aim for. Add --objective with a name from metrics.json.")
    if pool is not None:
        require_prefect_name("--pool", pool)
    trials = [a_possible_trial(overrides)] if searching else plan_trials(overrides)
    runs = [trial.settings for trial in trials] + (some_trials(overrides) if searching else [])
    warn_of_unused((key for key in given if not (pool and key == "placement.wait_seconds")), runs)
    name = " ".join(["sweep", *swept_keys(overrides)])
    folder = Path(trials[0].settings.output_dir).parent
    require_own(folder, [PARETO_PLOT])
    with services([trial.settings for trial in trials], pool), workspaces.workspace() as workspace:
        from quantmill.tasks.tracking.tracker import tracked_run

        with tracked_run(name, workspace, {SWEEP_TAG: "optuna" if searching else "grid"}) as tracker:
            tracker.tag({"arguments": shlex.join(override.lstrip("+") for override in overrides)})
            trial_runner = TrialRunner(tracker.run_id, workspace, objectives, pool, None if searching else len(trials))
            with _fanned_out(trial_runner, trials if pool and not searching else []):
                sweep(overrides, [trial.name for trial in trials], trial_runner, len(objectives), workspace / "hydra")
            outcomes = trial_runner.outcomes()
            _conclude(outcomes, objectives, folder, tracker)
    return next((code for code in (1, 2, 3) if any(outcome.code == code for outcome in outcomes)), 0)


@contextmanager
def _fanned_out(trial_runner: TrialRunner, trials: Sequence[Trial]) -> Iterator[None]:
    """Queue all trials on the pool at once. Each is then collected in turn, and finds its stages in the store."""
    from quantmill.pipeline.stages import read
    from quantmill.tasks.runner import CachedRunner
    from quantmill.tasks.workers import pools
    from quantmill.tasks.workers.placement import Placement

    finished = False
    try:
        for trial in trials:
            with workspaces.workspace() as workspace, suppress(InputError):  # The trial will meet it, and record it.
                placement = Placement(trial_runner.placed(trial.settings))
                runner = CachedRunner(placement, workspace, Spool(), trial_runner.by(trial.name), trial_runner.sweep)
                trial_runner.submitted[trial.name] = runner.submit(read)
        yield
        finished = True
    finally:
        for run in trial_runner.submitted.values():
            pools.cancel(run, if_begun=not finished)


def _conclude(outcomes: list[Outcome], objectives: list[Objective], folder: Path, spool: Spool) -> None:
    results = {outcome.name: outcome.result for outcome in outcomes if outcome.result}
    if results:
        objectives = objectives or ranking.default_objectives(list(results.values()))
        results = {name: results[name] for name in ranking.ranked(results, objectives)}
        axes = ranking.with_a_second(objectives)
        failed = [outcome.name for outcome in outcomes if not outcome.result]
        terminal.show_trials(results, failed, ranking.pareto_front(results, axes), [o.metric for o in objectives])
        require_own(folder, [PARETO_PLOT])
        ranking.draw_front(results, axes, folder / PARETO_PLOT)
        spool.log_files([folder / PARETO_PLOT])
        _name_the_best(results, objectives, spool)
        print(f"Wrote {PARETO_PLOT}, and each trial to the subfolder of its name, in {folder}")
        print(f"MLflow run {spool.run_id}; see its trials with: quantmill compare {spool.run_id[:8]}", flush=True)
    failures: dict[str, list[str]] = {}
    for outcome in outcomes:
        if outcome.error:
            failures.setdefault(outcome.error, []).append(outcome.name)
    for message, names in failures.items():
        terminal.show_error(message if len(names) == len(outcomes) else f"{', '.join(names)}: {message}")
    spool.tag({"trials": str(len(outcomes)), "trials.failed": str(len(outcomes) - len(results))})
    known = sorted({name for result in results.values() for name in result.metrics})
    for objective in objectives if results else ():
        if objective.metric not in known:
            raise InputError(f"No trial has the metric {objective.metric}. {suggest(objective.metric, known)}")


def _name_the_best(results: dict[str, "Result"], objectives: list[Objective], spool: Spool) -> None:
    name, best = next(iter(results.items()))
    if ranking.objective_values(best, objectives) is None:
        return
    command = f"quantmill --config {shlex.quote(str(Path(best.output_dir, 'config.yaml')))}"
    order = ", then ".join(objective.metric for objective in objectives)
    samples = "eval.path" if best.has_eval else "the held-out samples"
    print(f"Ranked by {order}, on {samples}: the best trial's figures are flattered by being chosen there.")
    print(f"{'No trial meets its gates. The best' if best.missed else 'The best'} is {name}. Repeat it with: {command}")
    spool.tag({"objective": order, "best.trial": name, "best.run_id": best.run_id, "best.command": command})
    spool.log_metrics({f"best.{metric}": value for metric, value in best.metrics.items()})
