"""Transfers a run's model and data to a worker, through the shared store."""

import dataclasses
from pathlib import Path

from quantmill.chat.source import open_chat
from quantmill.data.io.folders import list_files
from quantmill.graph import open_model
from quantmill.graph.io.validation import external_files, read_proto
from quantmill.output_ownership import ARRAYS
from quantmill.settings import Settings
from quantmill.settings.model_path import is_model_folder
from quantmill.stages.export import MODEL_FILE
from quantmill.storage import file_digest, json_digest
from quantmill.tasks.cache.shared_store import SharedStore
from quantmill.tasks.cache.store import Store, new_manifest
from quantmill.tasks.faults import TransientError

# By a setting's dotted name: the entry that holds it, and its path there.
SentInputs = dict[str, list[str]]

_TOKENIZER_FILES = ("tokenizer.json", "vocab.txt", "tokenizer_config.json")


def send_inputs(local: Settings, shared: SharedStore, workspace: Path) -> SentInputs:
    """Upload what the store does not hold yet. A path that is none here, such as a loader's, is left to the worker."""
    inputs = {"model.path": _model_files(str(local.model.path), local.model.trust, workspace)}
    for key, given in (("data.path", local.data.path), ("eval.path", local.eval.path)):
        if given and (path := Path(given)).exists():
            inputs[key] = path, [path / name for name in list_files(path)] if path.is_dir() else [path]
    if local.data.tokenizer and (path := Path(local.data.tokenizer)).exists():
        beside = [(path if path.is_dir() else path.parent) / name for name in _TOKENIZER_FILES]
        inputs["data.tokenizer"] = path, [path, *beside]
    if local.export.encodings:
        path = Path(local.export.encodings)
        inputs["export.encodings"] = path, [path, path.with_name(ARRAYS), *path.parent.glob(f"{MODEL_FILE}*")]
    return {key: _send(path, files, shared) for key, (path, files) in inputs.items()}


def receive_inputs(settings: Settings, sent: SentInputs, store: Store) -> Settings:
    for key, (name, inside) in sent.items():
        if (entry := store.find(name)) is None:
            raise TransientError(f"{key} is not in the worker's store. Give every host the same QUANTMILL_STORE.")
        section, _, field = key.partition(".")
        changed = dataclasses.replace(getattr(settings, section), **{field: str(entry.folder / inside)})
        settings = dataclasses.replace(settings, **{section: changed})
    return settings


def _model_files(location: str, trust: bool, workspace: Path) -> tuple[Path, list[Path]]:
    if is_model_folder(location):
        chat = open_chat(location, trust)
        return chat.folder, list(chat.stamps)
    model = open_model(location, trust=trust, workspace=workspace).path
    return model, [model, *external_files(read_proto(model), model)]


def _send(path: Path, paths: list[Path], shared: SharedStore) -> list[str]:
    # A folder of its own keeps the user's names apart from the manifest's.
    root, inside = (path, "files") if path.is_dir() else (path.parent, f"files/{path.name}")
    files = {f"files/{file.relative_to(root).as_posix()}": file for file in paths if file.is_file()}
    digests = {name: file_digest(file) for name, file in files.items()}
    name = f"input/{json_digest(digests)}"
    if shared.manifest(name) is None:
        shared.upload(name, files, new_manifest(digests, path.name, [], ""))
    return [name, inside]
