"""One model's folder in the zoo, and the ways to fill it."""

import csv
import shutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import torch

Settings = dict[str, object]


class Outputs(torch.nn.Module):
    """A transformers model that takes its inputs by position and returns only the named outputs."""

    def __init__(self, model: torch.nn.Module, inputs: list[str], outputs: list[str]) -> None:
        super().__init__()
        self.model, self.inputs, self.outputs = model, inputs, outputs

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        result = self.model(**dict(zip(self.inputs, tensors, strict=True)))
        return tuple(result[name] for name in self.outputs)


@dataclass(frozen=True)
class Entry:
    folder: Path
    data: Path

    @property
    def model(self) -> Path:
        return self.folder / "model.onnx"

    def copy_model(self, path: str | Path) -> None:
        shutil.copyfile(path, self.model)

    def copy_shipped_model(self, package: str, file: str) -> None:
        self.copy_model(str(distribution(package).locate_file(file)))

    def export(
        self,
        load: Callable[[], torch.nn.Module],
        example: Mapping[str, torch.Tensor],
        outputs: list[str],
        axes: tuple[str, ...] = ("batch",),
    ) -> None:
        """Export a transformers model with torch's default exporter. `axes` names the leading, dynamic ones."""
        if self.model.exists():
            return
        program = torch.onnx.export(
            Outputs(load(), list(example), outputs).eval(),
            tuple(example.values()),
            input_names=list(example),
            output_names=outputs,
            dynamic_shapes=(tuple(dict(enumerate(axes)) for _ in example),),
            verbose=False,
        )
        program.save(self.model, external_data=False)

    def fresh_folder(self, name: str) -> Path:
        shutil.rmtree(self.folder / name, ignore_errors=True)
        (self.folder / name).mkdir()
        return self.folder / name

    def save_feeds(self, name: str, feeds: Iterable[Mapping[str, np.ndarray]]) -> Path:
        """Write one file for each feed of the model."""
        folder = self.fresh_folder(name)
        for index, feed in enumerate(feeds):
            np.savez(folder / f"{index:04}.npz", **feed)
        return folder

    def sentences(self, part: str, count: int, words: int) -> list[str]:
        """Return the first SST-2 sentences of `part` ("train" or "dev"), cut to at most `words` words."""
        with (self.data / "sst2" / f"{part}.tsv").open(encoding="utf-8", newline="") as file:
            texts = [row["text"].strip() for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)]
        return [" ".join(text.split()[:words]) for text in texts[:count]]

    def first_lines(self, source: str, count: int) -> Path:
        path = self.folder / Path(source).name
        lines = (self.data / source).read_text(encoding="utf-8").splitlines(keepends=True)
        path.write_text("".join(lines[:count]), encoding="utf-8")
        return path
