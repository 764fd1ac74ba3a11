"""Logs an export as an MLflow model, so that an experiment stores the bytes of each distinct file once.

In a folder, each run has all its files, and equal ones are hard links to one another. A server or a bucket has no
links: there only the first run has the file, and a later run has a small model that loads the first one's.
"""

import filecmp
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import LoggedModel, LoggedModelOutput, LoggedModelStatus, Metric, Run
from mlflow.exceptions import MlflowException

from quantmill.chat.encodings import is_chat_output, model_files
from quantmill.output_ownership import ENCODINGS, holds_several_graphs
from quantmill.storage import file_digest, json_digest
from quantmill.tasks.tracking.mlflow_spool import Spool
from quantmill.tasks.tracking.mlflow_store import local_folder

MODEL_NAME = "model"
OUTPUT_TAG = "hash.output"
DESCRIPTION_TAG = "mlflow.note.content"
_FILE = "model.onnx"
_LOADER = '''"""Loads the logged model that holds this run's file."""

from pathlib import Path

import mlflow.pyfunc


def _load_pyfunc(path):
    return mlflow.pyfunc.load_model(Path(path).read_text())
'''


def output_digest(graph: Path) -> str:
    """The encodings of several graphs hold the digests of all their files."""
    files = (
        [graph.with_name(ENCODINGS)]
        if holds_several_graphs(graph.parent)
        else [graph, graph.with_name(f"{_FILE}.data")]
    )
    return json_digest([file_digest(file) for file in files if file.is_file() and file.stat().st_size])


def redundant_files(client: MlflowClient, spool: Spool) -> list[str]:
    """Name the model's files that a server already holds from an earlier run."""
    run, model = client.get_run(spool.run_id), spool.model or {}
    if model.get("copy", True) or local_folder(run.info.artifact_uri):
        return []
    if not (earlier := _stored(client, run, output_digest(Path(model["folder"], _FILE)))):
        return []
    names = [name for name in spool.files if name.startswith(_FILE)]
    backends = [name for name in spool.files if "/" in name]  # As qnn/model.onnx, which only a run holds.
    with suppress(MlflowException):  # Its run may be gone.
        folders = {name.rpartition("/")[0] for name in backends}
        held = {item.path for name in folders for item in client.list_artifacts(str(earlier.source_run_id), name)}
        names += [name for name in backends if name in held]
    return names


def log_model(client: MlflowClient, run_id: str, model: dict[str, Any]) -> None:
    """`model` is a spool's. The run has its parameters, tags and other files by now."""
    run, export = client.get_run(run_id), Path(model["folder"])
    earlier = _stored(client, run, digest := output_digest(export / _FILE))
    folder = local_folder(run.info.artifact_uri)
    if earlier and not (folder or model.get("copy", True)):
        _log_reference(client, run_id, logged := earlier, model["interface"])
    else:
        tags = {name: value for name, value in run.data.tags.items() if name.startswith(("source.", "hash."))}
        tags |= {OUTPUT_TAG: digest, DESCRIPTION_TAG: model.get("description", "")}
        logged = client.create_logged_model(run.info.experiment_id, MODEL_NAME, run_id, tags, run.data.params)
        if holds_several_graphs(export):
            _upload_folder(client, logged, export)
        else:
            _upload(client, logged, export, model["interface"])
        rows = model.get("metrics", [])  # With the times that the run has them under, so that it keeps one of each.
        metrics = [Metric(name, float(value), when, step, logged.model_id) for name, value, when, step in rows]
        client.log_batch(run_id, metrics)
        client.finalize_logged_model(logged.model_id, "READY")
    if folder:
        _link_equal_files([*_folders(client, earlier), *_folders(client, logged)])
    client.log_outputs(run_id, [LoggedModelOutput(logged.model_id, step=0)])


def _stored(client: MlflowClient, run: Run, digest: str) -> LoggedModel | None:
    """Return the experiment's latest logged model that still has this file."""
    condition, order = f"tags.`{OUTPUT_TAG}` = '{digest}'", [{"field_name": "creation_time", "ascending": False}]
    for model in client.search_logged_models([run.info.experiment_id], condition, order_by=order):
        files = client.list_logged_model_artifacts(model.model_id) if model.status == LoggedModelStatus.READY else []
        if {_FILE, ENCODINGS} & {item.path for item in files}:
            return model
    return None


def _folders(client: MlflowClient, model: LoggedModel | None) -> list[Path]:
    locations = [model.artifact_location] if model else []
    with suppress(MlflowException):  # Its run may be gone.
        locations += [client.get_run(str(model.source_run_id)).info.artifact_uri] if model else []
    return list(filter(None, map(local_folder, locations)))


def _link_equal_files(folders: Sequence[Path]) -> None:
    """A file system without hard links keeps the copies. MLflow replaces a file by renaming, which spares its twins."""
    first: dict[Path, Path] = {}
    for folder in folders:
        for file in [file for file in folder.rglob("*") if file.is_file()]:
            twin = first.setdefault(file.relative_to(folder), file)
            with suppress(OSError):
                if not twin.samefile(file) and filecmp.cmp(twin, file, shallow=False):
                    (link := file.with_name(f".{file.name}.link")).hardlink_to(twin)
                    link.replace(file)


def _upload(client: MlflowClient, logged: LoggedModel, export: Path, interface: dict[str, Any]) -> None:
    """MLflow writes the model's description around an empty graph: its own saving would lose external weights."""
    import mlflow.onnx
    import onnx
    from mlflow.models import Model

    with tempfile.TemporaryDirectory(prefix="quantmill-") as temporary:
        folder = Path(temporary, MODEL_NAME)
        mlflow.onnx.save_model(
            onnx.ModelProto(),
            folder,
            mlflow_model=Model(logged.artifact_location, logged.source_run_id, model_id=logged.model_id),
            onnx_execution_providers=["CPUExecutionProvider"],
            save_as_external_data=False,
            **_contract(interface),
        )
        files = [Path(shutil.copy(file, folder)) for file in export.glob(f"{_FILE}*")]
        description = Model.load(folder)
        description.model_size_bytes = sum(file.stat().st_size for file in files)
        description.save(folder / "MLmodel")
        client.log_model_artifacts(logged.model_id, str(folder))


def _upload_folder(client: MlflowClient, logged: LoggedModel, export: Path) -> None:
    """MLflow's ONNX flavor cannot generate, so this is a folder to download and open in its runtime."""
    from mlflow.models import Model

    with tempfile.TemporaryDirectory(prefix="quantmill-") as temporary:
        for file in model_files(export):
            (copy := Path(temporary, file.relative_to(export))).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
        description = Model(logged.artifact_location, logged.source_run_id, model_id=logged.model_id)
        flavor = "quantmill_chat" if is_chat_output(export) else "quantmill_seq2seq"
        description.add_flavor(flavor, format_version=1).save(Path(temporary, "MLmodel"))
        client.log_model_artifacts(logged.model_id, temporary)


def _log_reference(client: MlflowClient, run_id: str, stored: LoggedModel, interface: dict[str, Any]) -> None:
    """MLflow resolves runs:/RUN_ID/model only to a run's own logged model, or to this folder of its artifacts."""
    import mlflow.pyfunc

    with tempfile.TemporaryDirectory(prefix="quantmill-") as temporary:
        loader, uri, folder = (Path(temporary, name) for name in ("quantmill_reference.py", "uri.txt", MODEL_NAME))
        loader.write_text(_LOADER, encoding="utf-8")
        uri.write_text(stored.model_uri, encoding="utf-8")
        mlflow.pyfunc.save_model(str(folder), loader.stem, str(uri), [str(loader)], **_contract(interface))
        client.log_artifacts(run_id, str(folder), MODEL_NAME)


def _contract(interface: dict[str, Any]) -> dict[str, Any]:
    import onnxruntime
    from mlflow.models import ModelSignature

    inputs, outputs = _schema(interface["inputs"]), _schema(interface["outputs"])
    requirements = [f"{name}=={version(name)}" for name in ("mlflow", "onnx")]
    return {
        "signature": ModelSignature(inputs, outputs) if inputs else None,
        "pip_requirements": [*requirements, f"onnxruntime=={onnxruntime.__version__}"],
    }


def _schema(specs: Sequence[dict[str, Any]]) -> Any:
    """Return None where MLflow could not state the tensors: a sequence, a map, or an unknown rank."""
    import numpy as np
    from mlflow.types import Schema, TensorSpec

    if not specs or any(spec["shape"] is None for spec in specs):
        return None
    shapes = [[size if isinstance(size, int) and size > 0 else -1 for size in spec["shape"]] for spec in specs]
    pairs = zip(specs, shapes, strict=True)
    return Schema([TensorSpec(np.dtype(spec["dtype"]), shape, spec["name"]) for spec, shape in pairs])
