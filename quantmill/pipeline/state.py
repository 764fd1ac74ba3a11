"""A run between two stages, and the loop that takes it through them with either runner."""

import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from quantmill.errors import InputError
from quantmill.findings import Findings
from quantmill.pipeline.inputs import Inputs
from quantmill.pipeline.out_of_memory import OutOfMemoryError, with_half_the_batch
from quantmill.pipeline.stage import Decisions, Stage
from quantmill.quantization import Plan
from quantmill.settings import Settings, changed
from quantmill.stages.edits import settle_edits
from quantmill.stages.search import with_found_overrides
from quantmill.stages.verify.saturation import early_warning

_log = logging.getLogger("quantmill")


class Output(NamedTuple):
    """A stage's result as a runner hands it on."""

    artifacts: Mapping[str, Any]  # The objects, or whatever the runner loads them from.
    findings: Findings
    decisions: Decisions


class Runner(Protocol):
    def run(self, stage: Stage, state: "RunState") -> Output: ...

    def load(self, name: str, artifacts: Mapping[str, Any]) -> Any:
        """Return the artifact of that name."""

    def open_graph(self, name: str, settings: Settings) -> "RunState":
        """Start the run of one of a model's several graphs."""

    def store(self, plan: Plan) -> Mapping[str, Any]:
        """Return the artifacts for a plan that no stage made."""


@dataclass(frozen=True, eq=False)
class RunState:
    """Each stage takes one and returns the next. None is ever changed."""

    runner: Runner
    given: Settings
    inputs: Inputs
    artifacts: Mapping[str, Any] = field(default_factory=dict)
    decisions: Decisions = field(default_factory=Decisions)
    findings: Findings = field(default_factory=Findings)
    is_edited: bool = False  # Whether the plan is the user's, so that the settings alone would not give it again.
    passed: frozenset[str] = frozenset()  # The stages that ran, or were not needed when their turn came.

    @cached_property
    def settings(self) -> Settings:
        """The given settings with what the clock decided, so that a saved config gives the same file."""
        settings, decided = self.given, self.decisions
        if decided.is_full_range:
            settings = changed(settings, target__weights__pair_limit=None)
        if decided.overrides is not None:
            settings = with_found_overrides(settings, decided.overrides)
        if decided.train_steps is not None:
            settings = changed(settings, train__epochs=None, train__steps=decided.train_steps, train__max_minutes=None)
        return settings

    @property
    def plan(self) -> Plan:
        """A copy of the plan so far. Hand it back with `with_plan`."""
        return self.load("plan").copy()

    def with_plan(self, plan: Plan) -> "RunState":
        """Return a state from which the later stages go on with `plan`."""
        if "exported" in self.artifacts:
            raise InputError("The plan is exported, so an edit would not reach the file. Edit it before export.")
        settle_edits(plan := plan.copy())
        artifacts = {**self.artifacts, **self.runner.store(plan)}
        decisions = dataclasses.replace(self.decisions, refined=None)  # That SQNR was another plan's.
        return dataclasses.replace(self, artifacts=artifacts, decisions=decisions, is_edited=True)

    def load(self, name: str) -> Any:
        if name not in self.artifacts:
            raise ValueError(f"No stage has made the {name} yet. Run the stages in their order.")
        return self.runner.load(name, self.artifacts)

    def needs(self, stage: Stage) -> bool:
        return stage.when(self.settings, self.decisions)

    def passing(self, *stages: Stage) -> "RunState":
        return dataclasses.replace(self, passed=self.passed | {stage.name for stage in stages})


def run_stage(stage: Stage, state: RunState) -> RunState:
    """Return the state after `stage`. It does nothing if the settings do not ask for it."""
    if not (state := state.passing(stage)).needs(stage):
        return state
    if stage.may_replan and state.is_edited:
        _log.warning("The %s stage may dispatch again, and undo your edit. Edit the plan after replan.", stage.name)
    output = state.runner.run(stage, state)
    if output.decisions.may_overflow and (warning := early_warning(state.settings.target)):
        _log.warning("%s", warning)
    return dataclasses.replace(
        state,
        artifacts={**state.artifacts, **output.artifacts},
        decisions=state.decisions.updated(output.decisions),
        findings=Findings.merged(state.findings, output.findings),
    )


def run_stages(
    stages: Sequence[Stage], start: RunState, run: Callable[[Stage, RunState], RunState] = run_stage
) -> RunState:
    """Run the stages in turn. When memory runs out, start again with half the batch, which shapes every result."""
    while True:
        state = start
        try:
            for stage in stages:
                state = run(stage, state) if state.needs(stage) else state.passing(stage)
            return state
        except OutOfMemoryError as error:
            failed = str(error)  # The stage's tensors are freed only once the exception is gone.
        given = with_half_the_batch(start.given, failed)
        inputs = dataclasses.replace(start.inputs, data=start.inputs.data.with_batch_size(given.data.batch_size))
        start = dataclasses.replace(start, given=given, inputs=inputs)
