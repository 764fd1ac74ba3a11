"""The end of a sweep: the ranking, its picture, and the registration of the best trial."""

import shlex
from pathlib import Path

from quantmill.errors import InputError, suggest
from quantmill.flows.cli import terminal
from quantmill.flows.sweep import ranking
from quantmill.flows.sweep.ranking import Objective
from quantmill.flows.sweep.trials import Outcome
from quantmill.output_ownership import PARETO_PLOT, require_own
from quantmill.result import Result
from quantmill.settings.saved_config import read_saved
from quantmill.tasks.tracking.mlflow_spool import Spool


def conclude(
    outcomes: list[Outcome], earlier: list[Outcome], objectives: list[Objective], folder: Path, spool: Spool
) -> None:
    """`earlier` are those that a stored study already held. They are ranked too."""
    failed = [outcome.name for outcome in outcomes if not outcome.result]
    results = {outcome.name: outcome.result for outcome in [*earlier, *outcomes] if outcome.result}
    if results:
        objectives = objectives or ranking.default_objectives(list(results.values()))
        results = {name: results[name] for name in ranking.ranked(results, objectives)}
        axes = ranking.with_a_second(objectives)
        terminal.show_trials(results, failed, ranking.pareto_front(results, axes), [o.metric for o in objectives])
        require_own(folder, [PARETO_PLOT])
        folder.mkdir(parents=True, exist_ok=True)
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
    spool.tag({"trials": str(len(outcomes)), "trials.failed": str(len(failed))})
    known = sorted({name for result in results.values() for name in result.metrics})
    for objective in objectives if results else ():
        if objective.metric not in known:
            raise InputError(f"No trial has the metric {objective.metric}. {suggest(objective.metric, known)}")


def _name_the_best(results: dict[str, Result], objectives: list[Objective], spool: Spool) -> None:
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
    _register(name, best, spool)


def _register(name: str, best: Result, spool: Spool) -> None:
    from quantmill.tasks.tracked_run import register_trial

    if not (config := Path(best.output_dir, "config.yaml")).is_file():
        print(f"Its folder, from an earlier command of the study, is gone. MLflow run {best.run_id} has its files.")
    elif (model := read_saved(config).model.name) and best.missed:
        print(f"Nothing is registered as {model}, since no trial meets its gates.")
    elif model and (registered := register_trial(best).registered):
        print(f"A sweep registers only its best trial, here {name}. {registered.summary}")
        spool.tag({"best.version": str(registered.version)})
