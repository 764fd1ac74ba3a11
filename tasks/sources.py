"""Models that only the orchestration can find: those that MLflow holds. The engine is handed a local path."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import yaml

from quantmill.errors import InputError
from quantmill.settings import Settings


def require_model_with_data(settings: Settings) -> None:
    has_data = settings.data.path is not None or settings.data.loader.get("_target_") is not None
    if settings.model.path is None and (has_data or settings.eval.path is not None):
        raise InputError("There is data but no model. Add model.path=FILE, or give no path at all to run the example.")
    if settings.model.path is not None and not has_data:
        raise InputError("There is a model but no data. Add data.path=PATH, with a few hundred typical inputs.")


def local_model(path: str, workspace: Path) -> str:
    """Return `path`, or for a `models:/` or `runs:/` URI the ONNX file, downloaded into `workspace`."""
    if not path.startswith(("models:/", "runs:/")):
        return path
    folder = workspace / "mlflow"
    folder.mkdir()
    found = _download(path, folder)
    if found.is_dir():
        return str(_onnx_file_in(found, path))
    for location in _external_files(found):
        beside = (found.parent / location).resolve()
        if beside.is_relative_to(found.parent.resolve()):  # The engine refuses any other, with its reason.
            beside.parent.mkdir(parents=True, exist_ok=True)
            _download(f"{path.rpartition('/')[0]}/{location}", workspace / "weights").replace(beside)
    return str(found)


@contextmanager
def named_as(path: str | None, local: str | None) -> Iterator[None]:
    """Have a refusal name the URI that the user gave, and not its download."""
    try:
        yield
    except InputError as error:
        if path is None or local is None or path == local:
            raise
        raise InputError(str(error).replace(local, path)) from error


def _download(uri: str, folder: Path) -> Path:
    import mlflow
    from mlflow.exceptions import MlflowException

    from quantmill.tasks.mlflow_store import open_experiment

    client, _ = open_experiment()
    # A registered model is followed to its run through MLflow's global address, whatever the call is given.
    mlflow.set_tracking_uri(client.tracking_uri)
    try:
        return Path(mlflow.artifacts.download_artifacts(uri, dst_path=str(folder)))
    except (MlflowException, OSError) as error:
        raise InputError(
            f"MLflow cannot supply {uri}: {str(error).splitlines()[0].rstrip('.')}. Give models:/NAME/VERSION, "
            "models:/NAME@ALIAS or runs:/RUN_ID/PATH, and set MLFLOW_TRACKING_URI if a server holds the model."
        ) from error


def _onnx_file_in(folder: Path, uri: str) -> Path:
    files = sorted(folder.rglob("*.onnx"))
    with suppress(OSError, LookupError, TypeError, yaml.YAMLError):
        named = folder / yaml.safe_load((folder / "MLmodel").read_text(encoding="utf-8"))["flavors"]["onnx"]["data"]
        files = [named] if named in files else files
    if not files:
        raise InputError(f"{uri} holds no ONNX file. Export the model to ONNX, and log it with mlflow.onnx.log_model.")
    if len(files) > 1:
        names = ", ".join(file.relative_to(folder).as_posix() for file in files)
        raise InputError(f"{uri} holds several ONNX files: {names}. Name one, as in runs:/RUN_ID/PATH/FILE.onnx.")
    return files[0]


def _external_files(model: Path) -> set[str]:
    import onnx_ir as ir

    if model.suffix != ".onnx":
        return set()
    try:
        graphs = list(ir.load(model).graphs())
    except Exception:  # Whatever is wrong with the file, the engine is about to say it better.
        return set()
    tensors = [value.const_value for graph in graphs for value in graph.initializers.values()]
    tensors += [attribute.value for graph in graphs for node in graph for attribute in node.attributes.values()]
    return {str(tensor.location) for tensor in tensors if isinstance(tensor, ir.ExternalTensor)}
