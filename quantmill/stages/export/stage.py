"""From a plan to a QDQ model."""

from pathlib import Path

import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass

from quantmill.backends import Backend, backend_of
from quantmill.backends.qdq.containers import opset_for, require_exportable
from quantmill.backends.qdq.editor import halve_exact_floats, put_tuned_floats
from quantmill.backends.qdq.versions import set_opset
from quantmill.data import Samples
from quantmill.errors import InputError
from quantmill.findings import Findings
from quantmill.graph import clone_model, save_onnx
from quantmill.graph.io.annotations import strip_annotations
from quantmill.graph.passes.downcast import compute_in_float16
from quantmill.graph.passes.shape_inference import annotate
from quantmill.progress import track
from quantmill.quantization import Plan
from quantmill.settings import ExportSettings, Target
from quantmill.settings.export import FLOAT16_SCALES_OPSET, LOWEST_OPSET
from quantmill.stages.export.encodings import MODEL_FILE, write_encodings
from quantmill.stages.export.float16 import choose_float16
from quantmill.stages.export.short_names import shorten_names


@torch.no_grad()
def export(
    plan: Plan, target: Target, folder: Path, settings: ExportSettings | None = None, samples: Samples | None = None
) -> Findings:
    """Write `model.onnx` and `encodings.json` into `folder`, and what else the target's runtime takes.

    `samples` show what needs float32 in a float16 file.
    """
    require_exportable(plan)
    backend = backend_of(target)
    plan = backend.fitted_plan(plan)
    model, opset = clone_model(plan.model.ir), settings.opset if settings else None
    in_float16, findings = choose_float16(plan, model, settings or ExportSettings(), samples)
    has_float16_scales = backend.writer.quantizes_in_float16 and not in_float16.isdisjoint(plan.operations)
    lowest = FLOAT16_SCALES_OPSET if has_float16_scales else LOWEST_OPSET
    set_opset(model, max([lowest, *(opset_for(root.policy) for root in plan.groups())]), opset)
    writer = backend.writer(model, plan, target)
    writer.in_float16 = in_float16
    nodes = list(model.graph.all_nodes())
    for node in track(nodes, "Exporting", len(nodes)):
        writer.write(node)
    RemoveUnusedNodesPass()(model)
    put_tuned_floats(plan, model)
    if in_float16:
        annotate(model)
        compute_in_float16(model, writer.float16_nodes())
    halve_exact_floats(plan, model)
    strip_annotations(model)
    shorten_names(model, plan.model.ir)
    save_onnx(model, folder / MODEL_FILE)
    write_encodings(plan, target, model, writer.parameters.names(), folder)
    _write_extra_files(backend, plan, folder, opset)
    return findings


def _write_extra_files(backend: Backend, plan: Plan, folder: Path, opset: int | None) -> None:
    for name in backend.files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    declared = {*folder.rglob("*"), *(folder / name for name in backend.files)}
    backend.write_files(plan, folder, opset)
    if undeclared := sorted(file.relative_to(folder).as_posix() for file in set(folder.rglob("*")) - declared):
        raise InputError(f"{type(backend).__name__} wrote {', '.join(undeclared)}. List every file in its `files`.")
