"""An export folder of a decoder: ONNX Runtime GenAI's or Optimum's."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantmill.errors import InputError
from quantmill.graph.io.hub import OPTIMUM_GRAPHS, read_config

GENAI_CONFIG = "genai_config.json"
_WITH_PAST = OPTIMUM_GRAPHS[-1]


@dataclass(frozen=True)
class ExportFolder:
    path: Path
    graphs: tuple[str, ...]  # The ONNX files, relative to the folder. The first takes a prompt.

    @classmethod
    def find(cls, path: Path) -> "ExportFolder | None":
        if (path / GENAI_CONFIG).is_file():
            return cls(path, (_genai_graph(path / GENAI_CONFIG),))
        for prefix in ("", "onnx/"):
            if names := tuple(prefix + name for name in OPTIMUM_GRAPHS if (path / prefix / name).is_file()):
                return cls(path, names)
        return None

    @classmethod
    def at(cls, path: Path) -> "ExportFolder":
        found = cls.find(path)
        assert found is not None
        return found

    @property
    def is_genai(self) -> bool:
        return (self.path / GENAI_CONFIG).is_file()

    @property
    def prompt_graph(self) -> Path:
        return self.path / self.graphs[0]

    @property
    def step_graph(self) -> Path:
        """Older exports of Optimum have a second file for the steps after the prompt."""
        is_split = self.prompt_graph.name == "decoder_model.onnx" and self.graphs[-1].endswith(_WITH_PAST)
        return self.path / self.graphs[-1 if is_split else 0]

    def config(self, name: str) -> dict[str, Any]:
        return read_config(self.path / name)


def _genai_graph(file: Path) -> str:
    model = read_config(file).get("model", {})
    name = model.get("decoder", {}).get("filename")
    if not isinstance(name, str) or Path(name).name != name or {"encoder", "vision", "speech"} & model.keys():
        raise InputError(f"{file} does not describe one decoder in its folder. Give a model that takes only text.")
    return name
