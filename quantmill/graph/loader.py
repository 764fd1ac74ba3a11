"""Runs the graph passes on a source model, and keeps those that pass the equivalence check."""

import contextlib
import gc
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from quantmill.errors import InputError, first_line
from quantmill.graph.analysis.equivalence import Reference, run_source
from quantmill.graph.io.reader import read_model
from quantmill.graph.io.source import SourceModel
from quantmill.graph.io.validation import already_quantized
from quantmill.graph.io.writer import clone_model
from quantmill.graph.passes.blocked_layout import use_plain_layout
from quantmill.graph.passes.canonical_ops import (
    pool_spatial_means,
    scale_embedding_rows,
    simplify_pools,
    split_batch_norms,
    split_hard_swishes,
    use_hard_sigmoids,
    use_matmuls,
)
from quantmill.graph.passes.compound_ops import fuse_gelus, fuse_layer_norms
from quantmill.graph.passes.constant_folding import fold_constants
from quantmill.graph.passes.dead_code import prune, remove_dead_code
from quantmill.graph.passes.fused_ops import split_attention, split_fused_ops
from quantmill.graph.passes.layer_fusion import fold_into_layers, fold_pads, simplify_gemms
from quantmill.graph.passes.mask_floor import floor_masks_for_integers
from quantmill.graph.passes.normal_form import normalize
from quantmill.graph.passes.opset_upgrade import convert_opset
from quantmill.graph.passes.qdq_removal import SourceEncoding, remove_qdq
from quantmill.graph.passes.rms_normalization import divide_by_roots
from quantmill.graph.passes.shape_inference import annotate, forget_annotations
from quantmill.graph.passes.shared_constants import separate_vectors, tie_embeddings
from quantmill.graph.passes.space_to_depth import fold_space_to_depth
from quantmill.graph.passes.transposes import cancel_transposes
from quantmill.graph.passes.unit_transposes import fold_unit_transposes
from quantmill.graph.passes.upcast import compute_in_float32, types_to_replace
from quantmill.graph.prepared import PreparedModel
from quantmill.settings.export import LOWEST_OPSET

_UPCAST = "computing in float32"
_TAKEN_OVER = "The source has QDQ nodes. The figures for float are those of that file, with its quantization."

GraphPass = Callable[[ir.Model], object]
_PASSES: dict[str, GraphPass] = {
    _UPCAST: compute_in_float32,
    "inferring types and shapes": annotate,
    f"converting to opset {LOWEST_OPSET}": lambda model: convert_opset(model, LOWEST_OPSET),
    "undoing the NCHWc layout": use_plain_layout,
    "splitting fused ops": split_fused_ops,
    "splitting Attention": split_attention,
    "removing no-ops": prune,
    "folding Transposes of one token": fold_unit_transposes,
    "folding constants": fold_constants,
    "tying embeddings": tie_embeddings,
    "cancelling Transposes": cancel_transposes,
    "simplifying Gemm": simplify_gemms,
    "writing products as MatMul": use_matmuls,
    "simplifying pools": simplify_pools,
    "fusing hard sigmoids": use_hard_sigmoids,
    "dividing in RMS normalizations": divide_by_roots,
    "folding Pad into Conv": fold_pads,
    "folding space-to-depth into Conv": fold_space_to_depth,
    "folding BatchNorm, scales and biases into layers": fold_into_layers,
    "separating shared biases": separate_vectors,
}
_REWRITES: dict[str, GraphPass] = {
    "BatchNormalization": split_batch_norms,
    "Gather": scale_embedding_rows,
    "Gelu": fuse_gelus,
    "HardSwish": split_hard_swishes,
    "LayerNormalization": fuse_layer_norms,
    "ReduceMean": pool_spatial_means,
}


def load_model(
    source: SourceModel,
    probe: Mapping[str, np.ndarray] | None,
    results: list[Any] | None = None,
    rewritten: Collection[str] = (),
) -> PreparedModel:
    """Return the cleaned model, checked against the source on `probe`, one batch that the source runs on.

    Without a probe nothing is checked, which is enough to describe the model. `results` are the source's for
    the probe, if the caller has them. `rewritten` are the target's `rewritten_ops`.
    """
    if results is None and not source.has_qdq:  # First, so that the session and the graph are never in memory together.
        results = [] if probe is None else run_source(source.loaded_from, probe)
    model = _read(source)
    encodings = _without_qdq(model, source) if source.has_qdq else ()
    expected = None if source.has_qdq else results
    check: GraphPass = (lambda _: None) if probe is None else Reference(model, probe, expected).require_same
    rewrites = _REWRITES | {"Softmax": lambda graph: floor_masks_for_integers(graph, probe)}
    passes = _PASSES | {f"rewriting {op_type}": rewrites[op_type] for op_type in rewritten}
    with np.errstate(all="ignore"):
        cleaned, notes = _clean_at_once(model, passes, check) or _clean_stepwise(model, passes, check)
    replaced = types_to_replace(model)
    if replaced and cleaned is not model and not any(_UPCAST in note for note in notes):
        names = " and ".join(dtype.numpy().name for dtype in replaced)
        notes.insert(0, f"The model's {names} parts now compute in float32. Its inputs and outputs keep their types.")
    return PreparedModel(cleaned, (*notes, *[_TAKEN_OVER] * source.has_qdq), encodings)


def _without_qdq(model: ir.Model, source: SourceModel) -> tuple[SourceEncoding, ...]:
    try:
        return tuple(remove_qdq(model))
    except ValueError as error:
        raise already_quantized(source.path, str(error)) from error


def _read(source: SourceModel) -> ir.Model:
    try:
        model = read_model(source.loaded_from)
        normalize(model)
    except Exception as error:
        cause = error.__cause__ if isinstance(error.__cause__, Exception) else error
        raise InputError(
            f"Cannot read the graph of {source.path}: {first_line(cause)}. Export the model again."
        ) from error
    return model


def _clean_at_once(
    model: ir.Model, passes: Mapping[str, GraphPass], check: GraphPass
) -> tuple[ir.Model, list[str]] | None:
    with contextlib.suppress(Exception):  # The pass at fault is found by trying each in turn.
        cleaned = clone_model(model)
        for graph_pass in passes.values():
            graph_pass(cleaned)
            remove_dead_code(cleaned)
        annotate(cleaned)
        check(cleaned)
        return cleaned, []
    return None


def _clean_stepwise(model: ir.Model, passes: Mapping[str, GraphPass], check: GraphPass) -> tuple[ir.Model, list[str]]:
    gc.collect()  # Graphs are cyclic, so one that was dropped holds its weights until now.
    try:
        check(model)
    except Exception as error:
        return model, [
            f"The graph is used as it is, since the source's results could not be reproduced: {first_line(error)}."
        ]
    notes, refresh = [], forget_annotations
    for description, graph_pass in passes.items():
        gc.collect()
        try:
            trial = clone_model(model)
            graph_pass(trial)
            remove_dead_code(trial)
            if graph_pass is not annotate:
                refresh(trial)
            check(trial)
        except Exception as error:
            notes.append(f"Loading skipped the pass for {description}: {first_line(error)}.")
        else:
            model = trial
            if graph_pass is annotate:  # It works on this model, so it may follow the later passes.
                refresh = annotate
    return model, notes
