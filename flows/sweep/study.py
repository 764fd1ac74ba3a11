"""`hydra/sweeper=optuna`: a study, in memory or in a database, that a later command can go on with."""

import dataclasses
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import optuna
from hydra.utils import instantiate
from omegaconf import DictConfig
from optuna.trial import FrozenTrial, TrialState
from sqlalchemy.exc import SQLAlchemyError

from quantmill.errors import InputError, first_line, require_choice, require_positive
from quantmill.flows.cli import terminal
from quantmill.flows.config.errors import as_input_error
from quantmill.flows.sweep.launchers import Launch
from quantmill.flows.sweep.plan import Trial, name_by_values, proposed_trial
from quantmill.flows.sweep.ranking import Objective, objective_values
from quantmill.flows.sweep.search_space import distributions, violations, with_values
from quantmill.flows.sweep.trials import Outcome
from quantmill.result import Result
from quantmill.settings import Settings
from quantmill.storage import json_digest, require_readable
from quantmill.tasks.cache.leases import lease_seconds, repeating

STUDY_FORMAT = 1
_RECORD, _HEARTBEAT = "quantmill", "quantmill.heartbeat"  # User attributes.
_BEATS_A_LEASE = 6
_DIRECTIONS = {"maximize": 1, "minimize": -1}
_NO_BEARING = ("output_dir", "device", "placement", "run")  # On what a trial finds.


class Search:
    """Checks its config when it is made, and touches the storage only in `open`."""

    def __init__(self, overrides: Sequence[str], hydra: DictConfig, objectives: Sequence[Objective]) -> None:
        optuna.logging.set_verbosity(logging.ERROR)
        self._overrides, self._config, self._space = overrides, hydra.sweeper, distributions(overrides)
        with as_input_error("hydra.sweeper cannot be set up"):
            require_positive("hydra.sweeper.n_trials", self._config.n_trials)
            require_positive("hydra.sweeper.n_jobs", self._config.n_jobs)
            if self._config.study_name and not self._config.storage:
                raise InputError(
                    "hydra.sweeper.study_name needs a place. Add hydra.sweeper.storage=sqlite:///study.db."
                )
            self.name: str = self._config.study_name or hydra.job.name
            self.objectives = _directed(objectives, self._config.direction)
            self._sampler(0)
        self.earlier: list[Outcome] = []

    def open(self, settings: Settings) -> None:
        """Create the study, or load it if it has the same aim. `settings` are those of any trial."""
        from quantmill.tasks.tracking.tracker import flat_params

        directions: list[Any] = ["maximize" if objective.direction > 0 else "minimize" for objective in self.objectives]
        try:
            self._study = study = optuna.create_study(
                storage=self._config.storage, study_name=self.name, directions=directions, load_if_exists=True
            )
        except (SQLAlchemyError, ImportError, RuntimeError, ValueError) as error:
            raise InputError(
                f"hydra.sweeper.storage cannot be opened: {first_line(error.__cause__ or error)}. Give a database's "
                "URL, as in sqlite:///study.db."
            ) from error
        free = tuple(f"{key}." for key in (*self._space, *_NO_BEARING))
        fixed = {key: value for key, value in flat_params(settings).items() if not f"{key}.".startswith(free)}
        fixed |= self._content_hashes(settings) if self._config.storage else {}
        fixed["--objective"] = ",".join(map(str, self.objectives))
        if _RECORD in study.user_attrs:
            require_readable(f"The study {self.name}", study.user_attrs[_RECORD]["format_version"], STUDY_FORMAT)
        self._require_same(fixed, directions)
        if _RECORD not in study.user_attrs:
            study.set_user_attr(_RECORD, {"format_version": STUDY_FORMAT, "settings": fixed})
        study.sampler = self._sampler(len(study.trials))
        records = [trial.user_attrs[_RECORD] for trial in study.trials if _RECORD in trial.user_attrs]
        self.earlier = [Outcome(record["name"], 0, Result.from_dict(record["result"])) for record in records]
        if study.trials:
            terminal.show_heading(f"Going on with the study {self.name}. Finished trials: {len(records)}")

    def _content_hashes(self, settings: Settings) -> dict[str, str]:
        """A path may hold another model or other samples by now. What the search varies is left out."""
        from quantmill.tasks.tracked_run import opened_inputs

        sections = {key.partition(".")[0] for key in self._space}
        if "model" in sections:
            return {}
        with opened_inputs(settings, self.name) as (inputs, _):
            hashes = {"the model's content": inputs.source.digest}
            if not sections & {"data", "eval"}:
                parts = inputs.data.fit, inputs.data.verify
                hashes["the samples' content"] = json_digest([part.source.digest for part in parts])
        return {name: digest[:12] for name, digest in hashes.items()}

    def run(self, launch: Launch, prepare: Callable[[Trial], Trial]) -> list[Outcome]:
        outcomes: list[Outcome] = []
        while (left := self._config.n_trials - len(outcomes)) > 0:
            self._requeue_lost()
            with self._asking(min(left, self._config.n_jobs)) as asked:
                outcomes += self._run_batch(asked, launch, prepare, {o.name for o in [*self.earlier, *outcomes]})
        return outcomes

    @contextmanager
    def _asking(self, count: int) -> Iterator[list[optuna.Trial]]:
        asked: list[optuna.Trial] = []
        try:
            with repeating(lambda: _beat(asked), lease_seconds() / _BEATS_A_LEASE):
                for _ in range(count):
                    asked.append(self._study.ask(self._space))
                    _beat(asked[-1:])
                yield asked
        finally:
            for trial in self._running():
                if trial.number in (own.number for own in asked):
                    self._requeue(trial)

    def _run_batch(
        self, asked: list[optuna.Trial], launch: Launch, prepare: Callable[[Trial], Trial], taken: set[str]
    ) -> list[Outcome]:
        outcomes: dict[int, Outcome] = {}
        planned: dict[int, Trial] = {}
        for number, values in ((trial.number, trial.params) for trial in asked):
            words = with_values(self._overrides, values)
            name = f"{number + 1}_{name_by_values(words, list(self._space))}"
            try:
                planned[number] = prepare(proposed_trial(words, number, name, taken))
                taken.add(planned[number].name)
            except InputError as error:
                terminal.show_heading(f"Trial {number + 1}: {name} is refused")
                outcomes[number] = Outcome(name, 2, error=str(error))
        outcomes |= launch(planned)
        for trial in asked:
            self._tell(trial, outcomes[trial.number], planned.get(trial.number))
        return [outcomes[trial.number] for trial in asked]

    def _tell(self, trial: optuna.Trial, outcome: Outcome, planned: Trial | None) -> None:
        values = objective_values(outcome.result, self.objectives) if outcome.result else None
        with suppress(optuna.exceptions.UpdateFinishedTrialError):  # Another command took it for lost.
            if values is None or outcome.result is None or planned is None:
                trial.set_user_attr("error", outcome.error or "It lacks an objective's metric.")
                self._study.tell(trial, state=TrialState.FAIL, skip_if_finished=True)
                return
            for gate, violation in violations(planned.settings.gate, outcome.result).items():
                trial.set_constraint(gate, violation)
            trial.set_user_attr(_RECORD, {"name": outcome.name, "result": outcome.result.to_dict()})
            values = [value * objective.direction for value, objective in zip(values, self.objectives, strict=True)]
            self._study.tell(trial, values, skip_if_finished=True)

    def _sampler(self, trials_so_far: int) -> Any:
        """With the same seed, a resumed study would draw its first trials again."""
        seed = self._config.sampler.get("seed")
        return instantiate(self._config.sampler, **({} if seed is None else {"seed": seed + trials_so_far}))

    def _require_same(self, fixed: dict[str, str], directions: list[str]) -> None:
        """Trials of another model, gate or objective cannot be ranked with these."""
        stored = self._study.user_attrs.get(_RECORD, {}).get("settings", {})
        others = [
            f"{key}={stored[key]}, not {value}" for key, value in fixed.items() if stored.get(key, value) != value
        ]
        if [direction.name.lower() for direction in self._study.directions] != directions:
            others.append("other directions")
        for key, old in {key: old for trial in self._study.trials for key, old in trial.distributions.items()}.items():
            try:
                optuna.distributions.check_distribution_compatibility(old, self._space.get(key, old))
            except ValueError:
                others.append(f"other choices for {key}")
        if others:
            raise InputError(
                f"The stored study {self.name} was run with {others[0]}. Go on with that, or start a new study with "
                "hydra.sweeper.study_name=NAME."
            )

    def _running(self) -> list[FrozenTrial]:
        return self._study.get_trials(states=[TrialState.RUNNING])

    def _requeue_lost(self) -> None:
        """Other commands may be working on the study, so only a trial whose heartbeat has stopped is lost."""
        for trial in self._running():
            if time.time() - trial.user_attrs.get(_HEARTBEAT, time.time()) > lease_seconds():
                self._requeue(trial)

    def _requeue(self, trial: FrozenTrial) -> None:
        """Its values are tried next, and so its finished stages and checkpoints are not wasted."""
        self._study.tell(trial.number, state=TrialState.FAIL, skip_if_finished=True)
        self._study.enqueue_trial(trial.params)


def _beat(trials: Sequence[optuna.Trial]) -> None:
    """Optuna's own heartbeat serves only `Study.optimize`."""
    for trial in trials:
        trial.set_user_attr(_HEARTBEAT, time.time())


def _directed(objectives: Sequence[Objective], direction: Any) -> list[Objective]:
    if not objectives:
        raise InputError("A search needs something to aim for. Add --objective with a name from metrics.json.")
    if direction is None:
        return list(objectives)
    names = list(direction) if isinstance(direction, Sequence) and not isinstance(direction, str) else [direction]
    for name in names:
        require_choice("hydra.sweeper.direction", str(name), _DIRECTIONS)
    signs = [_DIRECTIONS[name] for name in names]
    if len(signs) != len(objectives) or any(o.sign == -sign for o, sign in zip(objectives, signs, strict=True)):
        raise InputError("hydra.sweeper.direction does not agree with --objective. Leave it out, or give one for each.")
    return [dataclasses.replace(objective, sign=sign) for objective, sign in zip(objectives, signs, strict=True)]
