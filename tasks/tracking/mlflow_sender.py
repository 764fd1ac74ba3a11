"""Sends a spool to MLflow. Each part is removed once it is sent, so a retry sends only the rest."""

from pathlib import PurePosixPath

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, LoggedModelInput, Metric, Param, RunTag

from quantmill.tasks.tracking.logged_model import log_model, redundant_files
from quantmill.tasks.tracking.mlflow_spool import Spool


def send(client: MlflowClient, spool: Spool) -> None:
    run = spool.run_id
    if spool.params or spool.tags or spool.metrics:
        client.log_batch(
            run,
            [Metric(name, float(value), when, step) for name, value, when, step in spool.metrics],
            [Param(*item) for item in spool.params.items()],
            [RunTag(*item) for item in spool.tags.items()],
        )
        spool.metrics, spool.params, spool.tags = [], {}, {}
    if spool.datasets:
        models = [LoggedModelInput(spool.source_model)] if spool.source_model else None
        client.log_inputs(run, [_dataset(**fields) for fields in spool.datasets], models)
        spool.datasets, spool.source_model = [], None
    for name in redundant_files(client, spool) if spool.model else ():
        del spool.files[name]
    for name, file in list(spool.files.items()):
        client.log_artifact(run, file, "/".join(PurePosixPath(name).parent.parts) or None)
        del spool.files[name]
    if spool.model:
        log_model(client, run, spool.model)
        spool.model = None
    if spool.status:
        client.set_terminated(run, spool.status)


def _dataset(context: str, **fields: str) -> DatasetInput:
    return DatasetInput(Dataset(**fields), [InputTag("mlflow.data.context", context)])
