"""One file a format. A reader is `reader(path, *, request)`, where `request` is optional, and returns the samples."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from quantmill.data.io.folders import Listing
from quantmill.data.source import Columns
from quantmill.errors import InputError
from quantmill.graph.interface import Interface
from quantmill.plugins import Registry
from quantmill.settings.data import DataSettings

# Traits: `suffixes`; `sidecar` for a format that also annotates other files; `labels_csv` if the reader uses that file.
READERS: Registry[Callable[..., Any]] = Registry("The reader", __name__)


@dataclass(frozen=True)
class Request:
    interface: Interface  # Without the inputs that `data.fill` gives.
    settings: DataSettings
    columns: Columns | None = None  # For the evaluation data: the columns that were read from the data.
    listing: Listing = field(default_factory=lambda: Listing(Path(), []))
    warnings: list[str] = field(default_factory=list)
    config: Mapping[str, Any] = field(default_factory=dict)  # As `Source.config`.
    section: str = "data"  # Or "eval", for messages.

    @property
    def files(self) -> list[Path]:
        return [self.listing.root / name for name in self.listing.names]

    def given_labels(self) -> Path:
        path = Path(os.path.expanduser(str(self.settings.labels)))  # noqa: PTH111 (pathlib raises on an unknown user)
        if not path.exists():
            raise InputError(f"{self.section}.labels is {path}, which does not exist. Check the path.")
        return path
