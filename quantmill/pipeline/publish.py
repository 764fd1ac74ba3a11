"""The end of a run: its gates, its report and its files in `output_dir`."""

import logging
from collections.abc import Sequence
from pathlib import Path

from quantmill.backends import backend_of
from quantmill.chat.folder import ExportFolder
from quantmill.errors import InputError
from quantmill.output_ownership import recorded_files
from quantmill.pipeline.gates import GateError, missed_gates, score_sign, with_evidence
from quantmill.pipeline.outputs import Mirror, write_outputs
from quantmill.pipeline.runs import stages_for
from quantmill.pipeline.state import RunState
from quantmill.quantization.plan import ENCODINGS_FILE
from quantmill.result import Result
from quantmill.settings import changed
from quantmill.stages.export import MODEL_FILE
from quantmill.stages.report import Run, render

_log = logging.getLogger("quantmill")


def publish(state: RunState) -> Result:
    """Write the outputs, also where a gate is missed."""
    stages = stages_for(state.inputs)
    if left_out := [name for name, stage in stages.items() if name not in state.passed and state.needs(stage)]:
        raise InputError(
            f"The settings ask for stages that have not run: {', '.join(left_out)}. Call their tasks in order, or "
            'switch them off, as with refine="none", search__floor_db=None or verify="none".'
        )
    settings, inputs, folder = state.settings, state.inputs, Path(state.settings.output_dir)
    if state.is_edited:  # Only the encodings can give this file again.
        settings = changed(settings, export__encodings=str(folder.absolute() / ENCODINGS_FILE), search__method="none")
    findings, sign = with_evidence(state.findings, inputs), score_sign(settings, inputs)
    missed = missed_gates(settings.gate, findings, sign)
    report = render(Run(findings, settings, missed, inputs.source, inputs.data, inputs.in_memory))
    exported = state.load("exported")
    graph, mirror = inputs.folder.graphs[0] if inputs.folder else MODEL_FILE, None
    extra_files: Sequence[str] = backend_of(settings.target).files
    if inputs.chat is not None or inputs.generates:
        graph, extra_files = (
            graph if inputs.generates else ExportFolder.at(exported).graphs[0],
            recorded_files(exported),
        )
    elif inputs.folder is not None:
        mirror = Mirror(graph, inputs.folder.companions())
    written = write_outputs(folder, exported, findings.metrics, settings, report, extra_files, mirror)
    for warning in findings.warnings:
        if warning not in inputs.logged:
            _log.warning("%s", warning)
    return Result(
        folder / graph,
        findings.metrics,
        findings.warnings,
        findings.notes,
        missed,
        findings.score_name,
        sign,
        inputs.data.has_eval,
        [path.relative_to(folder).as_posix() for path in written],
    )


def require_gates(result: Result) -> Result:
    if result.missed:
        raise GateError("\n".join(result.missed), result)
    return result
