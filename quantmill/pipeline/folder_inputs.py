"""A model that is given as a folder or a repository: its export, and what can be refused before the work."""

import tempfile
from pathlib import Path

from quantmill.backends import backend_of
from quantmill.data.readers.selection import existing
from quantmill.errors import InputError
from quantmill.graph import Interface, SourceModel, open_model
from quantmill.graph.interface import TensorSpec
from quantmill.graph.io.checkpoint import export_checkpoint
from quantmill.graph.io.model_folder import ModelFolder, open_folder
from quantmill.output_ownership import require_own
from quantmill.settings import Settings
from quantmill.storage import stamps_of
from quantmill.usage.generation import TEXT_OUTPUT


def require_data(settings: Settings, is_in_memory: bool = False) -> None:
    """Ahead of an export, which may take minutes."""
    if is_in_memory or settings.data.loader.get("_target_"):
        return
    if settings.data.path is None:
        raise InputError("There is a model but no data. Add data.path=PATH, with a few hundred typical inputs.")
    for section in ("data", "eval"):
        if (path := getattr(settings, section).path) and ":/" not in path:
            existing(f"{section}.path", path)


def exported_folder(location: str, trust: bool, workspace: Path) -> ModelFolder:
    if (folder := open_folder(location, trust)).graphs:
        return folder
    workspace.mkdir(parents=True, exist_ok=True)
    return export_checkpoint(folder, location, trust, Path(tempfile.mkdtemp(prefix="source-", dir=workspace)))


def open_seq2seq(folder: ModelFolder, settings: Settings, workspace: Path) -> SourceModel:
    """Return the whole as one model, from the encoder's inputs to a text."""
    _require_supported(settings)
    if not (folder.path / "tokenizer.json").is_file():
        raise InputError(
            f"{settings.model.path} has no tokenizer.json, so its tokens cannot be read as text. Save a fast tokenizer "
            "there with save_pretrained()."
        )
    stamps = stamps_of(folder.files())
    encoder, *_ = (open_model(folder.path / name, workspace=workspace) for name in folder.graphs)  # Each is checked.
    interface = Interface(encoder.interface.inputs, (TensorSpec(TEXT_OUTPUT, "object", (None,)),))
    return SourceModel(folder.path, interface, folder.digest(), stamps)


def _require_supported(settings: Settings) -> None:
    gate, score = settings.gate, settings.eval.score
    if settings.search.method == "auto" and gate.stated() and not gate.is_on_accuracy:
        raise InputError(
            "For an encoder and a decoder, search=auto meets gate.max_drop or gate.min_sqnr_db. State one."
        )
    refused = {
        f"train={settings.train.method}": settings.train.method != "none",
        f"eval.score={score}": score not in ("auto", "none", "wer", "chrf") and not settings.eval.has_own_score,
        "export.encodings": settings.export.encodings is not None,
        f"target={settings.target.name}": bool(backend_of(settings.target).files),  # Of one graph of fixed shapes.
        "model.shapes": bool(settings.model.shapes),
    }
    if stated := [name for name, is_stated in refused.items() if is_stated]:
        raise InputError(f"{stated[0]} is not available for an encoder and a decoder. Leave it out.")


def require_room_to_mirror(folder: ModelFolder, settings: Settings) -> None:
    output_dir = Path(settings.output_dir)
    if output_dir.resolve() in (folder.path.resolve(), Path(str(settings.model.path)).expanduser().resolve()):
        raise InputError(
            f"The result would overwrite the float model {settings.model.path}. Choose another output_dir."
        )
    require_own(output_dir, [*folder.graphs, *(f"{name}.data" for name in folder.graphs), *folder.companions()])
