"""Registers a result in MLflow, and promotes it to the `champion` alias if it is better."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from quantmill.errors import InputError
from quantmill.metrics import make_scorer
from quantmill.ort_session import open_session, runner_of
from quantmill.pipeline.state import RunState
from quantmill.stages.export import MODEL_FILE
from quantmill.stages.sqnr import SqnrMeter
from quantmill.storage import file_digest, json_digest, requiring_unchanged
from quantmill.tasks.cache.store import waiting_for
from quantmill.tasks.environment import home
from quantmill.tasks.runner import CachedRunner
from quantmill.tasks.sources import local_model
from quantmill.tasks.stage_tasks import retried_task
from quantmill.tasks.tracking.tracker import Tracker

ALIAS = "champion"

logger = logging.getLogger("quantmill")


@retried_task
def register(state: RunState, runner: CachedRunner, tracker: Tracker) -> str:
    """Register the file unless a version already holds it. Return a line that says what happened."""
    name, client, inputs = str(state.settings.model.name), tracker.client, state.inputs
    export: Path = state.load("exported")
    content = json_digest([file_digest(file) for file in sorted(export.glob(f"{MODEL_FILE}*"))])
    scoring = state.settings.eval.score, state.settings.eval.output, state.settings.eval.higher_is_better
    evidence = json_digest([inputs.source.digest, inputs.data.verify.digest, scoring])
    with _registry_lock(name, runner):
        try:
            client.create_registered_model(name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        same = client.search_model_versions(f"name = '{name}' AND tags.`hash.output` = '{content}'")
        if same:
            version, line = same[0], f"Nothing new to register: {name} version {same[0].version} is this very file."
        else:
            source, tags = client.get_logged_model(str(tracker.model_id)).artifact_location, {"hash.output": content}
            version = client.create_model_version(name, source, tracker.run_id, tags, model_id=tracker.model_id)
            line = f"Registered {name} version {version.version}."
        tracker.tag({"registry.version": f"{name}/{version.version}"})
        # An unchanged run tries no second promotion, and so never undoes an alias that a person has moved.
        if client.get_model_version(name, version.version).tags.get("hash.contest") != evidence:
            line += f" {_promote(state, runner.workspace, tracker, version, export / MODEL_FILE)}"
            client.set_model_version_tag(name, version.version, "hash.contest", evidence)
    return line


@contextmanager
def _registry_lock(name: str, runner: CachedRunner) -> Iterator[None]:
    key, what, shared = json_digest(name), f"another run to finish registering {name}", runner.cache.shared
    with (
        waiting_for(home() / "registry.lock", what),
        shared.lease(f"registry/{key}").held(what) if shared else nullcontext(),
    ):
        yield


def _promote(state: RunState, workspace: Path, tracker: Tracker, version: ModelVersion, file: Path) -> str:
    """Both files are measured now, on this run's samples: the holder's own figures may come from others."""
    client, name = tracker.client, version.name
    holder = client.get_registered_model(name).aliases.get(ALIAS)
    if holder is None or str(holder) == str(version.version):
        client.set_registered_model_alias(name, ALIAS, version.version)
        return f"It is the {ALIAS}."
    held = Path(local_model(f"models:/{name}/{holder}", workspace))
    written = Path(state.settings.output_dir).absolute()
    with requiring_unchanged({path: stamp for path, stamp in state.inputs.stamps.items() if path.parent != written}):
        try:
            (ours, our_words), (theirs, their_words) = _metrics_of(state, file), _metrics_of(state, held)
        except (InputError, LookupError, ValueError, RuntimeError) as error:
            logger.warning("%s version %s cannot be measured on these samples: %s", name, holder, error)
            return f"Version {holder} stays {ALIAS}, as the two cannot be compared."
    samples = "eval.path" if state.inputs.data.has_eval else "the held-out samples"
    if ours > theirs:
        client.set_registered_model_alias(name, ALIAS, version.version)
        return f"It is the new {ALIAS}: on {samples} it has {our_words}, and version {holder} has {their_words}."
    return f"Version {holder} stays {ALIAS}: on {samples} it has {their_words}, and this one has {our_words}."


def _metrics_of(state: RunState, file: Path) -> tuple[list[float], str]:
    """Return figures to compare in turn, the higher the better: the score, and then the SQNR."""
    source, samples = state.inputs.source, state.inputs.data.verify
    scorer = make_scorer(state.settings.eval, samples, source.interface)
    meter = SqnrMeter([spec.name for spec in source.interface.outputs if spec.dtype.startswith("float")])
    run_float, run = (runner_of(open_session(path)) for path in (source.path, file))
    for batch in samples.batches():
        outputs = run(batch.inputs)
        meter.add(run_float(batch.inputs), outputs, batch)
        if scorer is not None:
            scorer.update(outputs, batch)
    figures = {}
    if scorer is not None:
        score = scorer.result()["score"]
        figures[f"a score of {score:.2f}"] = score if scorer.higher_is_better else -score
    if meter.names:
        figures[f"{meter.sqnr_db:.1f} dB"] = meter.sqnr_db
    return list(figures.values()), " and ".join(figures) or "no figure"
