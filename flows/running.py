"""What the commands do once their settings are checked. The slow imports are inside the functions."""

import dataclasses
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from quantmill.errors import InputError
from quantmill.flows import terminal
from quantmill.flows.prefect_api import prefect_api
from quantmill.flows.sweeping import Trial, plan_trials, sweep
from quantmill.settings import Settings
from quantmill.tasks.result import Result
from quantmill.tasks.sources import local_model, named_as, require_model_with_data


def run_once(settings: Settings) -> int:
    with _services([settings]):
        terminal.show_result(_run(settings))
    return 0


def run_sweep(overrides: Sequence[str]) -> int:
    """Run every trial, also after one has failed, and return the exit code of the worst."""
    trials = plan_trials(overrides)
    names = [trial.name for trial in trials]

    def attempt(trial: Trial) -> Result | Exception:
        terminal.show_heading(f"Trial {names.index(trial.name) + 1} of {len(trials)}: {trial.name}")
        try:
            return _run(trial.settings, trial.name)
        except InputError as error:
            return error
        except Exception as error:
            traceback.print_exc()
            return error

    with _services([trial.settings for trial in trials]):
        outcomes = dict(zip(names, sweep(overrides, trials, attempt), strict=True))
        terminal.show_trials(outcomes, Path(trials[0].settings.output_dir).parent)
    errors = [outcome for outcome in outcomes.values() if isinstance(outcome, Exception)]
    if not errors:
        return 0
    return 2 if all(isinstance(error, InputError) for error in errors) else 1


def inspect_model(path: str, settings: Settings) -> str:
    from quantmill.inspection import describe_model

    with tempfile.TemporaryDirectory(prefix="quantmill-") as workspace:
        local = local_model(path, Path(workspace))
        with named_as(path, local):
            # The suggested command must name the URI, since the download is about to be deleted.
            return describe_model(local, settings, Path(workspace)).replace(local, path)


@contextmanager
def _services(runs: Sequence[Settings]) -> Iterator[None]:
    for settings in runs:
        require_model_with_data(settings)
    from quantmill.outputs import check_writable

    for settings in runs:
        check_writable(Path(settings.output_dir), settings.model.path)
    with prefect_api() as wait_until_ready:
        # An embedded server starts in its own process meanwhile.
        import quantmill.flows.quantize  # noqa: F401
        from quantmill.tasks.mlflow_store import open_experiment

        open_experiment()
        wait_until_ready()
        yield


def _run(settings: Settings, name: str | None = None) -> Result:
    from quantmill.flows.quantize import quantize

    return quantize(dataclasses.asdict(settings), name)
