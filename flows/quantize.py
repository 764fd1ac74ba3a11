"""The flow: one task a stage, each handed the store entries of those before it."""

import tempfile
from pathlib import Path
from typing import Any

from prefect import flow
from prefect.runtime import flow_run

from quantmill.graph import PreparedModel
from quantmill.settings import Settings, build
from quantmill.tasks import measuring, stages
from quantmill.tasks.environment import home
from quantmill.tasks.job import Job
from quantmill.tasks.result import Result
from quantmill.tasks.store import Store
from quantmill.tasks.tracking import tracked_run


@flow(name="quantmill", persist_result=False)
def quantize(config: dict[str, Any], name: str | None = None) -> Result:
    """Quantize a model as `config`, the content of a config.yaml, says. `name` names the MLflow run."""
    settings = build(Settings, config)
    with (
        tracked_run(settings, name) as tracker,
        tempfile.TemporaryDirectory(prefix="quantmill-", ignore_cleanup_errors=True) as workspace,
    ):
        tracker.tag({"prefect.flow_run_id": flow_run.id})
        job = Job(settings, Store(home() / "store"), tracker, Path(workspace))
        stages.check_inputs(job)
        model = stages.load(job)
        plan = stages.dispatch(job, model)
        statistics = stages.observe(job, model, plan)
        plan = stages.calibrate(job, model, plan, statistics)
        findings = []
        if settings.refine.method != "none":
            plan = stages.refine(job, model, plan, statistics)
            model = plan if PreparedModel.is_saved_in(plan.folder) else model
            findings.append(plan)
        if settings.train.method != "none":
            plan = stages.train(job, model, plan)
        exported = stages.export(job, model, plan)
        findings.append(measuring.size(job, model, plan, exported))
        if settings.verify.method != "none":
            findings += [measuring.verify(job, model, plan, exported), measuring.latency(job, exported)]
        return measuring.publish(job, exported, findings)
