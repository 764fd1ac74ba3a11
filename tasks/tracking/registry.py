"""Registers a run's file in MLflow, with where it came from and how it did."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from quantmill.result import HEADLINES, Registration
from quantmill.settings import Settings
from quantmill.storage import json_digest
from quantmill.tasks.cache.shared_store import SharedStore, shared_url
from quantmill.tasks.cache.store import waiting_for
from quantmill.tasks.environment import home
from quantmill.tasks.sources import own_name_error
from quantmill.tasks.tracking.logged_model import DESCRIPTION_TAG, OUTPUT_TAG, output_digest
from quantmill.tasks.tracking.promotion import Candidate, promote

# MLflow's open-source registry keeps only tags for a version. Its logged model has all parameters and metrics.
_PARAMS = ("target", "precision", "calibration.method", "refine.method", "search.method", "train.method")
_VERSIONS_TAG = "mlflow.modelVersions"  # By which MLflow's pages link a logged model to its versions.


def register(client: MlflowClient, candidate: Candidate) -> Registration:
    """Register the file unless a version already holds it, and settle the alias."""
    name, alias = str(candidate.settings.model.name), candidate.settings.registry.alias
    content = output_digest(candidate.file)
    with _registry_lock(name):
        try:
            client.create_registered_model(name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":
                raise
        same = client.search_model_versions(f"name = '{name}' AND tags.`{OUTPUT_TAG}` = '{content}'")
        if same:
            version, line = same[0], f"Nothing new to register: {name} version {same[0].version} is this very file."
        else:
            version = _create_version(client, name, candidate.run_id, content)
            line = f"Registered {name} version {version.version}."
        client.set_tag(candidate.run_id, "registry.version", f"{name}/{version.version}")
        line = f"{line} {promote(client, candidate, client.get_model_version(name, version.version))}".strip()
        holds = str(client.get_registered_model(name).aliases.get(alias)) == str(version.version)
    return Registration(name, int(version.version), alias, holds, not same, line)


def require_other_model(client: MlflowClient, settings: Settings, source_id: str) -> None:
    """A source that is given by its run or its logged model may still be a version of `model.name`."""
    for version in client.search_model_versions(f"name = '{settings.model.name}'"):
        if source_id in str(version.source):
            raise own_name_error(settings)


def _create_version(client: MlflowClient, name: str, run_id: str, content: str) -> ModelVersion:
    run = client.get_run(run_id)
    assert run.outputs is not None
    model = client.get_logged_model(run.outputs.model_outputs[-1].model_id)
    tags = {key: value for key, value in run.data.tags.items() if key.startswith(("source.", "hash."))}
    tags |= {f"param.{key}": run.data.params[key] for key in _PARAMS}
    tags |= {f"metric.{key}": f"{run.data.metrics[key]:.6g}" for key in HEADLINES if key in run.data.metrics}
    tags |= {OUTPUT_TAG: content, "model_id": model.model_id}
    description = model.tags.get(DESCRIPTION_TAG)
    version = client.create_model_version(
        name, model.artifact_location, run_id, tags, description=description, model_id=model.model_id
    )
    versions = [*json.loads(model.tags.get(_VERSIONS_TAG, "[]")), {"name": name, "version": version.version}]
    client.set_logged_model_tags(model.model_id, {_VERSIONS_TAG: json.dumps(versions)})
    return version


@contextmanager
def _registry_lock(name: str) -> Iterator[None]:
    what, url = f"another run to finish registering {name}", shared_url()
    with (
        waiting_for(home() / "registry.lock", what),
        SharedStore(url).lease(f"registry/{json_digest(name)}").held(what) if url else nullcontext(),
    ):
        yield
