"""Sends a spool to MLflow. Each part is removed once it is sent, so a retry sends only the rest."""

import shutil
import tempfile
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path, PurePosixPath
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import LoggedModelOutput, Metric, Param, RunTag

from quantmill.tasks.tracking.mlflow_spool import Spool

MODEL_NAME = "model"


def send(client: MlflowClient, spool: Spool) -> str | None:
    """Return the id of the model, if one was logged."""
    run, model_id = spool.run_id, None
    if spool.params or spool.tags or spool.metrics:
        client.log_batch(
            run,
            [Metric(name, float(value), when, step) for name, value, when, step in spool.metrics],
            [Param(*item) for item in spool.params.items()],
            [RunTag(*item) for item in spool.tags.items()],
        )
        spool.metrics, spool.params, spool.tags = [], {}, {}
    for name, file in list(spool.files.items()):
        client.log_artifact(run, file, "/".join(PurePosixPath(name).parent.parts) or None)
        del spool.files[name]
    if spool.model:
        model_id = _log_model(client, run, Path(spool.model["folder"]), spool.model["interface"])
        spool.model = None
    if spool.status:
        client.set_terminated(run, spool.status)
    return model_id


def _log_model(client: MlflowClient, run: str, export: Path, interface: dict[str, Any]) -> str:
    """MLflow writes the model's description around an empty graph: its own saving would lose external weights."""
    import mlflow.onnx
    import onnx
    from mlflow.models import Model, ModelSignature

    logged = client.create_logged_model(client.get_run(run).info.experiment_id, MODEL_NAME, run)
    inputs, outputs = _schema(interface["inputs"]), _schema(interface["outputs"])
    with tempfile.TemporaryDirectory(prefix="quantmill-") as temporary:
        folder = Path(temporary, MODEL_NAME)
        mlflow.onnx.save_model(
            onnx.ModelProto(),
            folder,
            mlflow_model=Model(logged.artifact_location, run, model_id=logged.model_id),
            signature=ModelSignature(inputs, outputs) if inputs else None,
            pip_requirements=[f"{name}=={version(name)}" for name in ("mlflow", "onnx")] + [_runtime_requirement()],
            onnx_execution_providers=["CPUExecutionProvider"],
            save_as_external_data=False,
        )
        files = [Path(shutil.copy(file, folder)) for file in export.glob("model.onnx*")]
        description = Model.load(folder)
        description.model_size_bytes = sum(file.stat().st_size for file in files)
        description.save(folder / "MLmodel")
        client.log_model_artifacts(logged.model_id, str(folder))
    client.finalize_logged_model(logged.model_id, "READY")
    client.log_outputs(run, [LoggedModelOutput(logged.model_id, step=0)])
    return str(logged.model_id)


def _runtime_requirement() -> str:
    import onnxruntime

    return f"onnxruntime=={onnxruntime.__version__}"


def _schema(specs: Sequence[dict[str, Any]]) -> Any:
    """Return None where MLflow could not state the tensors: a sequence, a map, or an unknown rank."""
    import numpy as np
    from mlflow.types import Schema, TensorSpec

    if not specs or any(spec["shape"] is None for spec in specs):
        return None
    shapes = [[size if isinstance(size, int) and size > 0 else -1 for size in spec["shape"]] for spec in specs]
    pairs = zip(specs, shapes, strict=True)
    return Schema([TensorSpec(np.dtype(spec["dtype"]), shape, spec["name"]) for spec, shape in pairs])
