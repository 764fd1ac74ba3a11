"""The tasks from the float model to the exported file. Each names what its result depends on, and calls the engine."""

from pathlib import Path

from quantmill.graph import PreparedModel, load_model
from quantmill.quantization import Plan
from quantmill.stages import calibration
from quantmill.stages.dispatch import dispatch as dispatch_model
from quantmill.stages.export import encodings_digest, read_encodings
from quantmill.stages.export import export as export_plan
from quantmill.stages.refine import refine as refine_plan
from quantmill.storage import read_versioned_json, write_versioned_json
from quantmill.tasks.job import Job
from quantmill.tasks.shared_store import STORE_FORMAT
from quantmill.tasks.stage_task import stage_task
from quantmill.tasks.store import Entry

_OBSERVED = "observed.json"


def read_plan(model: Entry, plan: Entry) -> Plan:
    return Plan.load(plan.folder, PreparedModel.load(model.folder))


@stage_task
def load(job: Job) -> Entry:
    def build(folder: Path) -> str:
        model = load_model(job.inputs.source, job.inputs.probe, job.inputs.probe_results)
        model.save(folder)
        return "; ".join([f"{model.ir.graph.num_nodes()} ops", *(note.rstrip(".") for note in model.notes)])

    return job.fetch("load", {"source": job.inputs.source.digest, "probe": job.inputs.probe_digest}, build)


@stage_task
def read(job: Job) -> Entry:
    """The model and the plan of an earlier run, from its encodings.json."""
    path, target = Path(str(job.local.export.encodings)), job.settings.target

    def build(folder: Path) -> str:
        plan = read_encodings(path, job.inputs.source.interface, target)
        plan.model.save(folder)
        plan.save(folder)
        return path.name

    depends_on = {"source": job.inputs.source.digest, "encodings": encodings_digest(path), "target": target.name}
    return job.fetch("read", depends_on, build)


@stage_task
def dispatch(job: Job, model: Entry) -> Entry:
    target, precision, overrides = job.settings.target, job.settings.precision, job.settings.early_overrides

    def build(folder: Path) -> str:
        plan = dispatch_model(PreparedModel.load(model.folder), target, precision, overrides)
        plan.save(folder)
        write_versioned_json(folder / _OBSERVED, STORE_FORMAT, {"names": calibration.observed_tensors(plan)})
        return f"{precision} on {target.name}"

    return job.fetch("dispatch", {"model": model, "target": target, "bits": precision, "overrides": overrides}, build)


@stage_task
def observe(job: Job, model: Entry, plan: Entry) -> Entry:
    """Keyed by the tensors' names and not by the plan, so that other widths and observers share one pass."""
    names = read_versioned_json(plan.folder / _OBSERVED, STORE_FORMAT)["names"]
    samples = job.inputs.data.calibration

    def build(folder: Path) -> str:
        calibration.collect_statistics(PreparedModel.load(model.folder), names, samples, job.device).save(folder)
        return f"{len(names)} tensors on {len(samples)} samples"

    depends_on = {"model": model, "names": sorted(names), "samples": samples.digest, "on": job.where("observe")}
    return job.fetch("observe", depends_on, build)


@stage_task
def calibrate(job: Job, model: Entry, plan: Entry, statistics: Entry) -> Entry:
    settings, select = job.settings.calibration, job.inputs.data.select

    def build(folder: Path) -> str:
        observed = calibration.Statistics.load(statistics.folder)
        calibration.calibrate(read_plan(model, plan), observed, settings, select, job.device).save(folder)
        return settings.method

    depends_on = {"plan": plan, "statistics": statistics, "settings": settings, "select": select.digest}
    return job.fetch("calibrate", depends_on, build)


@stage_task
def refine(job: Job, model: Entry, plan: Entry, statistics: Entry) -> Entry:
    """The entry holds a plan and the findings, and a model too if the graph changed."""
    settings, data = job.settings, job.inputs.data

    def build(folder: Path) -> str:
        start, observed = read_plan(model, plan), calibration.Statistics.load(statistics.folder)
        refined, findings = refine_plan(start, observed, settings, data, job.device)
        if refined.model is not start.model:
            refined.model.save(folder)
        refined.save(folder)
        findings.save(folder)
        return f"{sum(findings.metrics.values()):+.1f} dB"

    # The calibrated plan's key covers the target, the precision, the overrides, the observer and the other samples.
    depends_on = {"plan": plan, "method": settings.refine.method, "on": job.where("refine")}
    if settings.tries_reconstruction or settings.refine.method == "reconstruction":
        depends_on["fit"] = data.fit.digest
    return job.fetch("refine", depends_on, build)


@stage_task
def export(job: Job, model: Entry, plan: Entry) -> Entry:
    def build(folder: Path) -> str:
        export_plan(read_plan(model, plan), job.settings.target, folder, job.settings.export)
        return ", ".join(sorted(file.name for file in folder.iterdir()))

    return job.fetch("export", {"plan": plan, "target": job.settings.target, "settings": job.settings.export}, build)
