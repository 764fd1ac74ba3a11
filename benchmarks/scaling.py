"""How memory grows with the data, and time with the graph."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.generated import NODES_A_BLOCK, write_model
from benchmarks.processes import Record
from benchmarks.result_files import conditions, save
from benchmarks.workspace import StepError, Workspace, emptied, parser_for, required

_PARTS = ("folder", "npz", "nodes")
_PHOTOS_A_SAMPLE = 1.4  # A quarter of the data is held out.
_SIDE, _WIDTH = 224, 32
_MEAN, _STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def _run(workspace: Workspace, folder: Path, settings: dict[str, Any]) -> Record:
    settings = settings | {"refine": workspace.options.refine}
    record = workspace.job("timed.quantize", folder / "quantize.json", settings=settings, output_dir=folder / "result")
    return required(record, "quantmill")


def _pixels(photo: Path) -> np.ndarray:
    with Image.open(photo) as image:
        left, top = ((side - _SIDE) // 2 for side in image.size)
        crop = image.convert("RGB").crop((left, top, left + _SIDE, top + _SIDE))
    return ((np.asarray(crop, np.float32) / 255 - _MEAN) / _STD).transpose(2, 0, 1)


def _photos(data: Path, samples: int, form: str, folder: Path) -> dict[str, Any]:
    """The data set grows with the samples, or a reader that loads it whole would pass."""
    photos = sorted(
        file for file in (data / "imagenet").glob("*/*") if file.suffix.lower() in (".jpg", ".jpeg", ".png")
    )
    if len(photos) < (count := round(samples * _PHOTOS_A_SAMPLE)):
        raise StepError(f"{samples} samples need {count} photos, and {data / 'imagenet'} has {len(photos)}.")
    if form == "npz":
        np.savez(folder / "photos.npz", pixels=np.array([_pixels(photo) for photo in photos[:count]], order="C"))
        return {"data.path": folder / "photos.npz"}
    for index, photo in enumerate(photos[:count]):
        shutil.copyfile(photo, folder / f"{index:05}{photo.suffix}")
    return {"data.path": folder, "data.resize": "none"}


def memory(workspace: Workspace, form: str) -> Iterator[Record]:
    options, model = workspace.options, workspace.settings("resnet18")["model.path"]
    for samples in options.samples:
        folder = emptied(options.work / "scaling" / f"{form}-{samples}")
        data = _photos(options.data, samples, form, emptied(folder / "data"))
        run = _run(workspace, folder, {"model.path": model, "data.samples": samples} | data)
        shutil.rmtree(folder / "data")
        yield {"form": form, "samples": samples, "peak_mb": run["peak_mb"]}


def nodes(workspace: Workspace) -> Iterator[Record]:
    for blocks in (max(1, count // NODES_A_BLOCK) for count in workspace.options.nodes):
        folder = emptied(workspace.options.work / "scaling" / f"nodes-{blocks * NODES_A_BLOCK}")
        run = _run(workspace, folder, write_model(folder, blocks, _WIDTH))
        row = {"nodes": blocks * NODES_A_BLOCK, "seconds": run["seconds"], "opening_seconds": run["opening_seconds"]}
        yield row | {"cpu_ms_a_node": 1000 * run["cpu_seconds"]["run"] / row["nodes"]}


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS)
    parser.add_argument("--samples", nargs=2, type=int, default=[100, 1000])
    parser.add_argument("--nodes", nargs="+", type=int, default=[2500, 10000])
    parser.add_argument("--refine", default="auto", help="quantmill's choice; none is quicker")
    workspace = Workspace(options := parser.parse_args())
    measured = conditions(settings=f"`refine={options.refine}`")
    for part in options.parts:
        if part == "nodes":
            save(options.results / "scaling_nodes.json", nodes(workspace), measured)
        else:
            save(options.results / "scaling_data.json", memory(workspace, part), measured, key=("form", "samples"))


if __name__ == "__main__":
    main()
