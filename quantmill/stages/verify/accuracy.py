"""The exported file against the float model, and against the simulation."""

from collections.abc import Callable
from pathlib import Path

import onnxruntime as ort
import torch

from quantmill.backends import Backend, backend_of
from quantmill.data import Samples
from quantmill.findings import Findings, some_of
from quantmill.graph import PreparedModel, SourceModel
from quantmill.graph.analysis.compared_tensors import between_selections, compared_names, compared_tensors
from quantmill.graph.analysis.selections import holding
from quantmill.graph.io.reader import read_model
from quantmill.graph.prepared import release_weights
from quantmill.ort_session import Runner
from quantmill.quantization import Plan
from quantmill.settings import EvalSettings, Target
from quantmill.settings.run import POOR_SQNR_DB
from quantmill.stages.batches import tracked_batches
from quantmill.stages.sqnr import SqnrMeter
from quantmill.stages.verify.answers import Answers
from quantmill.stages.verify.diagnosis import causes, diagnose
from quantmill.stages.verify.kernels import check_kernels
from quantmill.stages.verify.rules import check_rules
from quantmill.stages.verify.runners import exported_runners, float_runner
from quantmill.stages.verify.selection_check import SelectionCheck
from quantmill.stages.verify.simulation import SimulationCheck, compare_steps
from quantmill.storage import file_digest

_NOT_TRACED = "The error is not traced to layers, as a plan that is read from encodings has no float weights."


def verify(
    plan: Plan,
    target: Target,
    source: SourceModel,
    exported: Path,
    samples: Samples,
    evaluation: EvalSettings,
    device: torch.device | str = "cpu",
    load_float: Callable[[], PreparedModel] | None = None,
) -> Findings:
    """Raise `VerificationError` if the file breaks the target's rules, or does not match the simulation.

    `load_float` gives the cleaned float model, where the plan's own has lost its float weights.
    """
    structure = _check_structure(plan, target, exported, samples, device)
    release_weights(plan.model)
    findings = _compare(
        plan, target, float_runner(plan.model, source, load_float), source, exported, samples, evaluation, device
    )
    release_weights(plan.model)
    # Without the float weights, the analysis would blame the activations for all the error.
    diagnosis = Findings(notes=[_NOT_TRACED]) if load_float else diagnose(plan, samples, device)
    sqnr_db = findings.metrics.get("held_sqnr_db", findings.metrics["sqnr_db"])
    if sqnr_db < POOR_SQNR_DB:
        simulated_db = findings.details.get("departure", {}).get("simulated_db", 0)
        why = _runtime_cause(findings, simulated_db) if simulated_db >= POOR_SQNR_DB else causes(diagnosis)
        findings.warnings.append(
            f"Output SQNR is {sqnr_db:.1f} dB, under the {POOR_SQNR_DB:.0f} dB at which a model usually keeps its "
            f"accuracy. {why}"
        )
    if any(root.policy.dynamic for root in plan.groups()):
        findings.notes.append(
            "The file has dynamic scales, one for a whole batch, so its accuracy depends on the batch size. It was "
            f"measured at {min(samples.batch_size, len(samples))}. Set data.batch_size to the size that you serve, "
            "or use a static calibration, such as calibration=mse."
        )
    findings.details["model_sha256"] = file_digest(exported)
    for output, names in compared_tensors(plan.model.ir).items():
        if output not in names:
            findings.notes.append(
                f"{output} cannot be compared value by value, so its SQNR is that of {some_of(names)}."
            )
    return Findings.merged(findings, structure, diagnosis)


def _runtime_cause(findings: Findings, simulated_db: float) -> str:
    if remedy := findings.details.get("saturation_remedy"):
        return f"The cause is saturation: use {remedy}."
    return (
        f"The simulation gives {simulated_db:.1f} dB, so the runtime's kernels add the error, as those do that "
        "quantize a float input themselves. Try another precision, or search=auto, which measures the file."
    )


def _check_structure(
    plan: Plan, target: Target, exported: Path, samples: Samples, device: torch.device | str
) -> Findings:
    model, feed, backend = read_model(exported), next(samples.take([0]).batches()).inputs, backend_of(target)
    check_rules(model, target)
    steps = compare_steps(plan, model, samples, device)
    return Findings.merged(Findings(notes=[_what_ran(backend)]), steps, check_kernels(plan, backend, exported, feed))


def _what_ran(backend: Backend) -> str:
    if (version := backend.version()) is None:
        return f"Scores come from ONNX Runtime {ort.__version__}. {backend.unavailable}. No latency is reported."
    elsewhere = f" on this processor, and not from the hardware of {backend.target.name}"
    return f"Scores and latency come from {version}{'' if backend.is_served_here() else elsewhere}."


def _compare(
    plan: Plan,
    target: Target,
    run_float: Runner,
    source: SourceModel,
    exported: Path,
    samples: Samples,
    evaluation: EvalSettings,
    device: torch.device | str,
) -> Findings:
    names = compared_names(plan.model.ir)
    selections = SelectionCheck(plan.model.ir)
    run_held, run_served = exported_runners(plan.model, target, exported)
    meter, simulation = SqnrMeter(names, between_selections(plan.model.ir)), SimulationCheck(plan, names, device)
    answers = Answers(source.interface, samples, evaluation, names)
    for batch in tracked_batches(samples, "Verifying"):
        reference = run_float(batch.inputs)
        feed = holding(batch.inputs, reference, selections.held)
        held = run_held(feed)
        served = held if run_served is None else run_served(feed)
        meter.add(reference, held, batch)
        simulation.add(feed, reference, held, batch)
        selections.add(reference, served, batch)
        answers.add(reference, served, held, batch)
    has_signal = any(item.signal for item in meter.tensors.values())
    signal = Findings(details={"has_signal": has_signal})
    return Findings.merged(selections.findings(meter), signal, simulation.findings(target), answers.findings())
