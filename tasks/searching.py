"""The tasks that choose each layer's precision, and that apply the choice."""

import dataclasses
from pathlib import Path

from quantmill.quantization import Plan
from quantmill.stages import search as engine
from quantmill.stages.findings import Findings
from quantmill.tasks.job import Job
from quantmill.tasks.stage_task import stage_task
from quantmill.tasks.stages import read_plan
from quantmill.tasks.store import Entry


@stage_task
def search(job: Job, model: Entry, plan: Entry, refinement: Findings) -> Entry:
    """Holds only findings. `replan` makes the plan from them, so that a run and its config.yaml share every entry."""
    settings = job.settings

    def build(folder: Path) -> str:
        findings = _search(job, model, plan, refinement)[1]
        findings.save(folder)
        return f"{findings.metrics['changed_layers']:.0f} layers changed, for {settings.search.objective}"

    scoring = dataclasses.replace(settings.eval, path=None)
    judged_by = {"gate": settings.gate, "eval": scoring, "threads": settings.verify.threads, "export": settings.export}
    return job.fetch("search", _depends_on(job, plan) | judged_by | {"on": job.where("search")}, build)


@stage_task
def replan(job: Job, model: Entry, plan: Entry, refinement: Findings) -> Entry:
    """Late overrides, and the default fallback."""

    def build(folder: Path) -> str:
        changed, findings = _search(job, model, plan, refinement)
        changed.save(folder)
        findings.save(folder)
        late = len(job.settings.overrides) - len(job.settings.early_overrides)
        return (
            f"{late} ops at another precision"
            if late
            else f"{findings.metrics.get('changed_layers', 0):.0f} layers fell back"
        )

    widens = engine.may_fall_back(job.settings, refinement)
    return job.fetch("replan", _depends_on(job, plan) | {"widens": widens, "on": job.where("replan")}, build)


def _search(job: Job, model: Entry, plan: Entry, refinement: Findings) -> tuple[Plan, Findings]:
    inputs = job.inputs
    return engine.search(read_plan(model, plan), refinement, job.settings, inputs.source, inputs.data, job.device)


def _depends_on(job: Job, plan: Entry) -> dict[str, object]:
    settings = job.settings
    return {
        "plan": plan,
        "overrides": settings.overrides,
        "settings": settings.search,
        "fit": job.inputs.data.fit.digest,
    }
