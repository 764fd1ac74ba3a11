"""From a plan to a QDQ model."""

from pathlib import Path

import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass

from quantmill.graph import clone_model, save_onnx
from quantmill.progress import track
from quantmill.quantization import Plan
from quantmill.settings import ExportSettings, Target
from quantmill.stages.export.containers import opset_for, require_exportable
from quantmill.stages.export.editor import put_tuned_floats
from quantmill.stages.export.encodings import MODEL_FILE, write_encodings
from quantmill.stages.export.qnn import write_qnn
from quantmill.stages.export.versions import set_opset
from quantmill.stages.export.writer import Writer


@torch.no_grad()
def export(plan: Plan, target: Target, folder: Path, settings: ExportSettings | None = None) -> None:
    """Write `model.onnx` and `encodings.json` into `folder`, and what else the target's runtime takes."""
    require_exportable(plan)
    model, opset = clone_model(plan.model.ir), settings.opset if settings else None
    set_opset(model, max(opset_for(root.policy) for root in plan.groups()), opset)
    writer = Writer(model, plan, target)
    nodes = list(model.graph.all_nodes())
    for node in track(nodes, "Exporting", len(nodes)):
        writer.write(node)
    RemoveUnusedNodesPass()(model)
    put_tuned_floats(plan, model)
    _forget_inner_shapes(model)
    save_onnx(model, folder / MODEL_FILE)
    write_encodings(plan, target, model, writer.parameters.names(), folder)
    if target.runtime == "qnn":
        write_qnn(plan, folder, opset)


def _forget_inner_shapes(model: ir.Model) -> None:
    """The runtime infers what it needs. Given more, it forms SkipLayerNormalization, which is slower than its parts."""
    for node in model.graph:
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = None
