"""Transfers a run's model and data to a worker, through the shared store."""

import dataclasses
from pathlib import Path

from quantmill.chat.source import open_chat
from quantmill.data import Split
from quantmill.data.io.folders import list_files
from quantmill.graph import open_model
from quantmill.graph.io.hub import companions, configs_beside
from quantmill.graph.io.model_folder import is_chat_model, open_folder
from quantmill.graph.io.validation import external_files, read_proto
from quantmill.output_ownership import files_of_plan
from quantmill.settings import Settings
from quantmill.settings.model_path import is_model_folder
from quantmill.storage import file_digest, json_digest
from quantmill.tasks.cache.shared_store import SharedStore
from quantmill.tasks.cache.store import Store, new_manifest
from quantmill.tasks.faults import TransientError

# By a setting's dotted name: the entry that holds it, and its path there.
SentInputs = dict[str, list[str]]

_TOKENIZER_FILES = ("tokenizer.json", "vocab.txt", "vocab.json", "tokenizer_config.json", "chat_template.jinja")


def send_inputs(local: Settings, shared: SharedStore, workspace: Path, data: Split | None = None) -> SentInputs:
    """Upload what the store does not hold yet. A path that is none here, such as a loader's, is left to the worker."""
    inputs = {"model.path": _model_files(local, workspace)}
    for key, given in (("data.path", local.data.path), ("eval.path", local.eval.path)):
        if given and (path := Path(given)).exists():
            inputs[key] = path, _files_in(path)
    for section, samples in (("data", data and data.fit), ("eval", data and data.has_eval and data.verify)):
        found, given = samples and samples.source.annotations, getattr(local, section)
        # Labels that were found beside the samples' folder are not beside its copy.
        is_outside = found and given.path and not found.origin.absolute().is_relative_to(Path(given.path).absolute())
        if labels := given.labels or (found.origin if found and is_outside and found.files else None):
            inputs[f"{section}.labels"] = Path(labels), _files_in(Path(labels))
    if local.data.tokenizer and (path := Path(local.data.tokenizer)).exists():
        beside = [(path if path.is_dir() else path.parent) / name for name in _TOKENIZER_FILES]
        inputs["data.tokenizer"] = path, [path, *beside]
    if local.export.encodings:
        path = Path(local.export.encodings)
        inputs["export.encodings"] = path, files_of_plan(path)
    return {key: _send(path, files, shared) for key, (path, files) in inputs.items()}


def receive_inputs(settings: Settings, sent: SentInputs, store: Store) -> Settings:
    for key, (name, inside) in sent.items():
        if (entry := store.find(name)) is None:
            raise TransientError(f"{key} is not in the worker's store. Give every host the same QUANTMILL_STORE.")
        section, _, field = key.partition(".")
        changed = dataclasses.replace(getattr(settings, section), **{field: str(entry.folder / inside)})
        settings = dataclasses.replace(settings, **{section: changed})
    return settings


def _files_in(path: Path) -> list[Path]:
    return [path / name for name in list_files(path)] if path.is_dir() else [path]


def _model_files(local: Settings, workspace: Path) -> tuple[Path, list[Path]]:
    location, trust = str(local.model.path), local.model.trust
    if is_chat_model(location):
        chat = open_chat(location, trust)
        return chat.folder, list(chat.stamps)
    if is_model_folder(location):
        folder = open_folder(location, trust)
        return folder.path, folder.files()
    model = open_model(location, trust=trust, workspace=workspace).path
    configs = companions(configs_beside(model)) if local.data.discover else []
    return model, [model, *external_files(read_proto(model), model), *configs]


def _send(path: Path, paths: list[Path], shared: SharedStore) -> list[str]:
    # A folder of its own keeps the user's names apart from the manifest's.
    root = path if path.is_dir() else path.parent
    root = root if all(file.is_relative_to(root) for file in paths) else root.parent  # The configs above onnx/.
    inside = Path("files", path.relative_to(root)).as_posix()
    files = {f"files/{file.relative_to(root).as_posix()}": file for file in paths if file.is_file()}
    digests = {name: file_digest(file) for name, file in files.items()}
    name = f"input/{json_digest(digests)}"
    if shared.manifest(name) is None:
        shared.upload(name, files, new_manifest(digests, path.name, [], ""))
    return [name, inside]
