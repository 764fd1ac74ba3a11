"""Inputs that only the orchestration can find: those in MLflow or S3. The engine is handed local paths."""

import dataclasses
import re
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, cast

import yaml

from quantmill.errors import InputError
from quantmill.output_ownership import holds_several_graphs
from quantmill.settings import Settings, with_pin
from quantmill.settings.model_path import chat_hint, is_model_folder
from quantmill.tasks.cache.shared_store import open_url, reaching

if TYPE_CHECKING:
    from mlflow import MlflowClient

_REGISTERED = re.compile(r"models:/+(?P<name>[^/]+)(/(?P<version>[^/]+)|@(?P<alias>[^/@]+))/?")


def require_model_with_data(settings: Settings) -> None:
    """Refuse a source without samples, samples without a source, and a source that its result would replace."""
    has_data = settings.data.path is not None or settings.data.loader.get("_target_") is not None
    if settings.model.path is None and (has_data or settings.eval.path is not None):
        raise InputError("There is data but no model. Add model.path=FILE, or give no path at all to run the example.")
    if settings.model.path is not None and not has_data and not is_model_folder(settings.model.path):
        remedy = "Add data.path=PATH, with a few hundred typical inputs."
        raise InputError(f"There is a model but no data. {remedy}{chat_hint(settings.model.path)}")
    if (name := settings.model.name) and unversioned(settings.model.path) == f"models:/{name}":
        raise own_name_error(settings)


def own_name_error(settings: Settings) -> InputError:
    name = settings.model.name
    return InputError(
        f"model.name={name} is the float model's own name, so the quantized file could take its alias and be "
        f"quantized in its turn. Register under another, such as model.name='{name}-{settings.precision}'."
    )


def unversioned(uri: str | None) -> str | None:
    """Return what the versions of one registered model, or the commits of one file on the hub, have in common."""
    if found := _REGISTERED.fullmatch(uri or ""):
        return f"models:/{found['name']}"
    return uri and re.sub(r"^(hf://[^/]+/[^/@]+)@[^/]*", r"\1", uri)


def can_move(uri: str | None) -> bool:
    """Return whether `uri` goes by an alias, a stage, `latest`, or a branch or tag on the hub."""
    if found := _REGISTERED.fullmatch(uri or ""):
        return not (found["version"] or "").isdecimal()
    return bool(re.match(r"hf:/(?!/[^/]+/[^/@]+@[0-9a-f]{40}(/|$))", uri or ""))


def pinned(settings: Settings) -> Settings:
    """Return the settings with the version or commit that `model.path` stands for now."""
    return with_pin(settings, resolve(path)) if (path := settings.model.path) and can_move(path) else settings


def resolve(uri: str) -> str | None:
    if not (found := _REGISTERED.fullmatch(uri)):
        from quantmill.graph.io.source import at_hub_commit

        return at_hub_commit(uri)
    name, stage = found["name"], found["version"]
    with _asking_mlflow(uri) as client:
        if found["alias"]:
            return f"models:/{name}/{client.get_model_version_by_alias(name, found['alias']).version}"
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # Of stages, which URIs still take.
            versions = client.get_latest_versions(name, None if stage.lower() == "latest" else [stage])
    if not versions:
        raise InputError(f"MLflow cannot supply {uri}: there is no such version. Give models:/NAME@ALIAS or a number.")
    return f"models:/{name}/{max(int(version.version) for version in versions)}"


def with_local_paths(settings: Settings, workspace: Path, example: Callable[[], Path]) -> Settings:
    """`example` returns the folder of the built-in model and data."""
    paths: dict[str, str | None]
    if settings.model.path is None:
        folder, files = example(), {"model": "model.onnx", "data": "data.npz", "eval": "eval.npz"}
        paths = {section: str(folder / name) for section, name in files.items()}
    else:
        paths = {"model": local_model(settings.model.path, workspace)}
        for section in ("data", "eval"):
            if (url := getattr(settings, section).path or "").startswith("s3://"):
                paths[section] = str(_download(url, workspace))
    sections = {name: dataclasses.replace(getattr(settings, name), path=path) for name, path in paths.items()}
    return dataclasses.replace(settings, **sections)


def local_model(path: str, workspace: Path) -> str:
    """Return `path`, or for a URI of MLflow or S3 the ONNX file, downloaded into `workspace`."""
    if not path.startswith(("models:/", "runs:/", "s3://")):
        return path
    found = _download(path, workspace)
    if found.is_dir():
        return str(
            found if (found / "config.json").is_file() or holds_several_graphs(found) else _onnx_file_in(found, path)
        )
    for location in _external_files(found):
        beside = (found.parent / location).resolve()
        if beside.is_relative_to(found.parent.resolve()):  # The engine refuses any other, with its reason.
            beside.parent.mkdir(parents=True, exist_ok=True)
            _download(f"{path.rpartition('/')[0]}/{location}", workspace).replace(beside)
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


def _download(uri: str, workspace: Path) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="download-", dir=workspace))
    return _from_s3(uri, folder) if uri.startswith("s3://") else _from_mlflow(uri, folder)


def _from_s3(url: str, folder: Path) -> Path:
    filesystem, path = open_url("An input", url)
    parent, _, name = path.rpartition("/")
    with reaching(url):
        files = [file for file in filesystem.find(path) if not file.endswith("/") and ".." not in file.split("/")]
        if not files:
            raise InputError(f"There is nothing at {url}. Check the bucket and the path.")
        filesystem.get(files, [str(folder / file.removeprefix(parent).lstrip("/")) for file in files])
    return folder / name


def _from_mlflow(uri: str, folder: Path) -> Path:
    import mlflow

    with _asking_mlflow(uri) as client:
        # A registered model is followed to its run through MLflow's global address, whatever the call is given.
        is_set = mlflow.is_tracking_uri_set()
        if not is_set:
            mlflow.set_tracking_uri(client.tracking_uri)
        try:
            return Path(mlflow.artifacts.download_artifacts(uri, dst_path=str(folder)))
        finally:
            if not is_set:
                mlflow.set_tracking_uri(cast(str, None))


@contextmanager
def _asking_mlflow(uri: str) -> Iterator["MlflowClient"]:
    from mlflow.exceptions import MlflowException

    from quantmill.tasks.tracking.mlflow_store import open_experiment

    client, _ = open_experiment()
    try:
        yield client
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
    import onnx

    from quantmill.graph.io.validation import external_locations

    if model.suffix != ".onnx":
        return set()
    try:
        return set(external_locations(onnx.load(model, load_external_data=False), str(model)))
    except Exception:  # Whatever is wrong with the file, the engine is about to say it better.
        return set()
