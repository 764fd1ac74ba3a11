"""From a plan to a QDQ model."""

from pathlib import Path

import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass

from quantmill.backends import Backend, backend_of
from quantmill.backends.qdq.containers import opset_for, require_exportable
from quantmill.backends.qdq.editor import halve_exact_floats, put_tuned_floats
from quantmill.backends.qdq.versions import set_opset
from quantmill.errors import InputError
from quantmill.graph import clone_model, save_onnx
from quantmill.graph.io.annotations import strip_annotations
from quantmill.progress import track
from quantmill.quantization import Plan
from quantmill.settings import ExportSettings, Target
from quantmill.stages.export.encodings import MODEL_FILE, write_encodings
from quantmill.stages.export.short_names import shorten_names


@torch.no_grad()
def export(plan: Plan, target: Target, folder: Path, settings: ExportSettings | None = None) -> None:
    """Write `model.onnx` and `encodings.json` into `folder`, and what else the target's runtime takes."""
    require_exportable(plan)
    model, opset = clone_model(plan.model.ir), settings.opset if settings else None
    set_opset(model, max(opset_for(root.policy) for root in plan.groups()), opset)
    backend = backend_of(target)
    writer = backend.writer(model, plan, target)
    nodes = list(model.graph.all_nodes())
    for node in track(nodes, "Exporting", len(nodes)):
        writer.write(node)
    RemoveUnusedNodesPass()(model)
    put_tuned_floats(plan, model)
    halve_exact_floats(plan, model)
    strip_annotations(model)
    shorten_names(model, plan.model.ir)
    save_onnx(model, folder / MODEL_FILE)
    write_encodings(plan, target, model, writer.parameters.names(), folder)
    _write_extra_files(backend, plan, folder, opset)


def _write_extra_files(backend: Backend, plan: Plan, folder: Path, opset: int | None) -> None:
    for name in backend.files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    declared = {*folder.rglob("*"), *(folder / name for name in backend.files)}
    backend.write_files(plan, folder, opset)
    if undeclared := sorted(file.relative_to(folder).as_posix() for file in set(folder.rglob("*")) - declared):
        raise InputError(f"{type(backend).__name__} wrote {', '.join(undeclared)}. List every file in its `files`.")
