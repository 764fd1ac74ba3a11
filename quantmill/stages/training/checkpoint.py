"""The training state of one unit, and the file from which it resumes."""

import json
import logging
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from quantmill.stages.training.optimizer import State
from quantmill.storage import require_readable

CHECKPOINT_FORMAT = 4
_STATES = "best", "current", "moments"

_log = logging.getLogger("quantmill")


@dataclass
class Checkpoint:
    start_merit: list[float]
    best_merit: list[float]
    step: int = 0
    backoff: float = 1.0  # A factor on the learning rates, halved after a non-finite loss.
    history: list[tuple[int, dict[str, float]]] = field(default_factory=list)
    best: State = field(default_factory=dict)
    current: State = field(default_factory=dict)
    moments: State = field(default_factory=dict)

    def save(self, path: Path) -> None:
        """A kill at any moment leaves the last whole checkpoint."""
        progress = json.dumps({name: value for name, value in vars(self).items() if name not in _STATES})
        tensors = {
            f"{state}/{name}": tensor.cpu().contiguous()
            for state in _STATES
            for name, tensor in getattr(self, state).items()
        }
        header = {"format_version": str(CHECKPOINT_FORMAT), "facts": progress, "checksum": _checksum(progress, tensors)}
        temporary = path.with_suffix(".tmp")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            save_file(tensors, temporary, header)
            temporary.replace(path)
        except (OSError, SafetensorError) as error:
            with suppress(OSError):
                temporary.unlink()
            _log.info("Training goes on without a checkpoint, as %s cannot be written: %s", path, error)

    @classmethod
    def load(cls, path: Path) -> "Checkpoint | None":
        """Return None if there is no whole one of this format."""
        try:
            with safe_open(path, "pt") as file:
                header = file.metadata()
                version, progress, checksum = int(header["format_version"]), header["facts"], header["checksum"]
                tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118 - not a dict
        except (OSError, SafetensorError, ValueError, LookupError, TypeError):
            return None
        require_readable(str(path), version, CHECKPOINT_FORMAT)
        if version < CHECKPOINT_FORMAT or checksum != _checksum(progress, tensors):
            return None
        checkpoint = cls(**json.loads(progress))
        for key, tensor in tensors.items():
            state, _, name = key.partition("/")
            getattr(checkpoint, state)[name] = tensor
        return checkpoint


def steps_done(folder: Path) -> int:
    """Return the step at which training would resume from a folder that holds a `from-step-N` file for each unit."""
    files = {int(file.stem.rpartition("-")[2]): file for file in folder.glob("from-step-*.safetensors")}
    found = ((first, Checkpoint.load(files[first])) for first in sorted(files, reverse=True))
    return next((first + checkpoint.step for first, checkpoint in found if checkpoint), 0)


def _checksum(progress: str, tensors: State) -> str:
    total = zlib.crc32(progress.encode())
    for key, tensor in sorted(tensors.items()):
        total = zlib.crc32(f"{key}{tensor.shape}{tensor.dtype}".encode(), total)
        total = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, total)
    return str(total)
