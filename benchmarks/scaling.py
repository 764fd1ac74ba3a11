"""Check that memory does not grow with the data, and that time grows in step with the graph.

Exits with 1 if a figure misses its bar.
"""

import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.generated import NODES_A_BLOCK, write_model
from benchmarks.page import rewrite, table, verdict
from benchmarks.processes import Record
from benchmarks.workspace import StepError, Workspace, emptied, parser_for, required

_PARTS = ("folder", "npz", "nodes")
_MEMORY_GROWTH, _GROWTH_A_NODE = 1.15, 1.25
_PHOTOS_A_SAMPLE = 1.4  # A quarter of the data is held out.
_SIDE, _WIDTH = 224, 32
_MEAN, _STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def _run(workspace: Workspace, folder: Path, settings: dict[str, Any]) -> Record:
    settings = settings | {"refine": workspace.options.refine}
    record = workspace.job("ours.quantize", folder / "quantize.json", settings=settings, output_dir=folder / "result")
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


def memory(workspace: Workspace, form: str) -> tuple[str, bool]:
    options, runs = workspace.options, []
    model = workspace.settings("resnet18")["model.path"]
    for samples in options.samples:
        folder = emptied(options.work / "scaling" / f"{form}-{samples}")
        data = _photos(options.data, samples, form, emptied(folder / "data"))
        runs.append(_run(workspace, folder, {"model.path": model, "data.samples": samples} | data))
        shutil.rmtree(folder / "data")
    rows = [[f"{samples:,}", f"{run['peak_mb']:,.0f}"] for samples, run in zip(options.samples, runs, strict=True)]
    header = [f"Samples from {'an .npz' if form == 'npz' else 'a folder'}", "Peak MB"]
    return _judged(header, rows, runs[-1]["peak_mb"] / runs[0]["peak_mb"], _MEMORY_GROWTH)


def nodes(workspace: Workspace) -> tuple[str, bool]:
    sizes, runs = [max(1, count // NODES_A_BLOCK) * NODES_A_BLOCK for count in workspace.options.nodes], []
    for count in sizes:
        folder = emptied(workspace.options.work / "scaling" / f"nodes-{count}")
        runs.append(_run(workspace, folder, write_model(folder, count // NODES_A_BLOCK, _WIDTH)))
    parts = {
        "ONNX Runtime opening its sessions": [run["opening_seconds"] for run in runs],
        "All else": [run["seconds"] - run["opening_seconds"] for run in runs],
        "The whole run": [run["seconds"] for run in runs],
    }
    rows = []
    for name, seconds in parts.items():
        growth = (seconds[-1] / sizes[-1]) / (seconds[0] / sizes[0])
        rows.append([name, *(f"{part:.1f}" for part in seconds), f"{growth:.2f}"])
    rows[-1] += [f"at most {_GROWTH_A_NODE}", verdict(met := growth <= _GROWTH_A_NODE)]
    header = ["Part", *(f"Seconds at {count:,} nodes" for count in sizes), "Growth of the time a node", "Bar", ""]
    return table(header, rows), met


def _judged(header: list[str], rows: list[list[str]], growth: float, bar: float) -> tuple[str, bool]:
    rows[-1] += [f"{growth:.2f}", f"at most {bar}", verdict(growth <= bar)]
    return table([*header, "Over the first row", "Bar", ""], rows), growth <= bar


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS)
    parser.add_argument("--samples", nargs=2, type=int, default=[100, 1000])
    parser.add_argument("--nodes", nargs="+", type=int, default=[2500, 10000])
    parser.add_argument("--refine", default="auto", help="quantmill's choice; none is quicker")
    workspace = Workspace(options := parser.parse_args())
    used = "Default settings." if options.refine == "auto" else f"Default settings, but for `refine={options.refine}`."
    all_met = True
    for part in options.parts:
        try:
            text, met = nodes(workspace) if part == "nodes" else memory(workspace, part)
            rewrite(options.docs, f"scaling-{part}", [text, used])
        except StepError as error:
            print(f"{part}: {error}", file=sys.stderr)
            met = False
        all_met &= met
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
