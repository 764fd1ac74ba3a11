"""The exported file against the float model, and against the simulation."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir
import onnxruntime as ort
import torch

from quantmill.backends import Backend, backend_of
from quantmill.data import Batch, Samples
from quantmill.findings import Findings, some_of
from quantmill.graph import PreparedModel, SourceModel
from quantmill.graph.analysis.compared_tensors import between_selections, compared_names, compared_tensors
from quantmill.graph.analysis.selections import holding
from quantmill.graph.io.reader import read_model
from quantmill.graph.prepared import release_weights
from quantmill.memory import trim_heap
from quantmill.quantization import Plan
from quantmill.settings import EvalSettings, Target
from quantmill.settings.run import POOR_SQNR_DB
from quantmill.stages.batches import tracked_batches
from quantmill.stages.sqnr import SqnrMeter, as_numbers
from quantmill.stages.verify.answers import Answers
from quantmill.stages.verify.diagnosis import causes, diagnose
from quantmill.stages.verify.kernels import check_kernels
from quantmill.stages.verify.rules import check_rules
from quantmill.stages.verify.runners import exported_runners, float_runner
from quantmill.stages.verify.selection_check import SelectionCheck
from quantmill.stages.verify.simulation import SimulationCheck, compare_steps, samples_to_simulate
from quantmill.stages.verify.task_figures import is_far_from_float
from quantmill.stages.verify.work import affordable_samples, work_by_node
from quantmill.storage import file_digest

_NOT_TRACED = "The error is not traced to layers, as a plan that is read from encodings has no float weights."


class _Case(NamedTuple):
    feed: Mapping[str, Any]
    reference: Mapping[str, Any]
    result: Mapping[str, Any]
    batch: Batch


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
    plan = replace(backend_of(target).fitted_plan(plan), model=plan.model.for_few_passes())
    structure, affordable = _check_structure(plan, target, exported, samples, device)
    release_weights(plan.model)
    findings, cases = _compare(plan, target, source, load_float, exported, samples, evaluation, affordable)
    release_weights(plan.model)
    findings = Findings.merged(findings, _simulate(plan, target, cases, device))
    release_weights(plan.model)
    sqnr_db = findings.metrics.get("held_sqnr_db", findings.metrics["sqnr_db"])
    has_task = "task" in findings.details  # Its own figure then says whether the result is poor.
    is_poor = is_far_from_float(findings) if has_task else sqnr_db < POOR_SQNR_DB
    analysed = len(samples) if is_poor else affordable  # A poor result is worth the time.
    # Without the float weights, the analysis would blame the activations for all the error.
    diagnosis = Findings(notes=[_NOT_TRACED]) if load_float else diagnose(plan, samples, analysed, device)
    if is_poor and sqnr_db < POOR_SQNR_DB:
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
) -> tuple[Findings, int]:
    """Also return how many samples the simulation can afford."""
    steps = _check_nodes(plan, target, read_model(exported), samples, device)
    release_weights(plan.model)
    feed, backend = next(samples.take([0]).batches()).inputs, backend_of(target)
    work = work_by_node(plan.model, feed)
    release_weights(plan.model)
    kernels = check_kernels(plan, backend, exported, feed, work)
    return Findings.merged(Findings(notes=[_what_ran(backend)]), steps, kernels), affordable_samples(work)


def _check_nodes(
    plan: Plan, target: Target, exported: ir.Model, samples: Samples, device: torch.device | str
) -> Findings:
    check_rules(exported, target)
    return compare_steps(plan, exported, samples, device)


def _what_ran(backend: Backend) -> str:
    if (version := backend.version()) is None:
        return f"Scores come from ONNX Runtime {ort.__version__}. {backend.unavailable}. No latency is reported."
    if backend.is_emulated:
        return f"Scores come from {version}. No latency is reported, as its time here says nothing about a chip."
    elsewhere = f" on this processor, and not from the hardware of {backend.target.name}"
    return f"Scores and latency come from {version}{'' if backend.is_served_here() else elsewhere}."


def _compare(
    plan: Plan,
    target: Target,
    source: SourceModel,
    load_float: Callable[[], PreparedModel] | None,
    exported: Path,
    samples: Samples,
    evaluation: EvalSettings,
    affordable: int,
) -> tuple[Findings, list[_Case]]:
    """Score the file on all samples. Also return the results of a few, to simulate once the sessions are closed."""
    names, selections = compared_names(plan.model.ir), SelectionCheck(plan.model.ir)
    run_held, run_served = exported_runners(plan.model, target, exported, samples)
    trim_heap()
    run_float = float_runner(plan.model, source, load_float)
    meter = SqnrMeter(names, between_selections(plan.model.ir))
    answers = Answers(source.interface, samples, evaluation, names)

    def run(batch: Batch) -> _Case:
        reference = run_float(batch.inputs)
        feed = holding(batch.inputs, reference, selections.held)
        return _Case(feed, reference, run_held(feed), batch)

    def score(batch: Batch) -> int:
        """Return how many values were compared. A function, so that no batch's outputs outlive it."""
        feed, reference, held, _ = run(batch)
        served = held if run_served is None else run_served(feed)
        meter.add(reference, held, batch)
        selections.add(reference, served, batch)
        answers.add(reference, served, held, batch)
        return min(as_numbers(reference[name]).numel() for name in names)

    values = sum(map(score, tracked_batches(samples, "Verifying")))
    # Copied, as a result keeps all of its session's memory alive.
    simulated = samples_to_simulate(samples, affordable, values / len(samples))
    cases = [copy.deepcopy(run(batch)) for batch in simulated.batches()]
    signal = Findings(details={"has_signal": any(item.signal for item in meter.tensors.values())})
    return Findings.merged(selections.findings(meter), signal, answers.findings()), cases


def _simulate(plan: Plan, target: Target, cases: list[_Case], device: torch.device | str) -> Findings:
    check = SimulationCheck(plan, compared_names(plan.model.ir), device)
    while cases:
        check.add(*cases.pop())
    return check.findings(target)
