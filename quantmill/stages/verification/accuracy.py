"""The exported file against the float model, and against the simulation."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from quantmill.data import Batch, Samples
from quantmill.executor import TorchExecutor
from quantmill.graph import SourceModel
from quantmill.graph.judged import judged_names, judged_tensors
from quantmill.graph.weights import read_model
from quantmill.quantization import Plan
from quantmill.settings import EvalSettings, Target
from quantmill.settings.run import POOR_SQNR_DB
from quantmill.stages.batches import tracked_batches
from quantmill.stages.fidelity import Fidelity
from quantmill.stages.findings import Findings, some_of
from quantmill.stages.verification import openvino
from quantmill.stages.verification.answers import Answers
from quantmill.stages.verification.diagnosis import causes, diagnose
from quantmill.stages.verification.kernels import check_kernels
from quantmill.stages.verification.rules import check_rules
from quantmill.stages.verification.running import exported_runner, float_runner
from quantmill.stages.verification.runtimes import has_own_runtime, what_ran
from quantmill.stages.verification.saturation import can_saturate, remedy_for
from quantmill.stages.verification.steps import compare_steps
from quantmill.storage import file_digest

_SAMPLES_TO_SIMULATE = 16
# Kernels differ from the simulation by a step here and there, which moves the error about but does not double it.
_TOLERATED_DEPARTURE_DB = 3.0
_NOTICEABLE_SATURATION_DB = 1.0
_FLOAT_NOISE_DB = 60.0
_NO_SIGNAL = (
    "The float model gives only zeros, NaNs or infinities on these samples, so the SQNR means nothing. "
    "Check the samples and their preprocessing."
)


def verify(
    plan: Plan,
    target: Target,
    source: SourceModel,
    exported: Path,
    samples: Samples,
    evaluation: EvalSettings,
    device: torch.device | str = "cpu",
) -> Findings:
    """Raise `VerificationError` if the file breaks the target's rules, or departs from the simulation."""
    structure = _check_structure(plan, target, exported, samples, device)
    findings = _compare(plan, target, source, exported, samples, evaluation, device)
    diagnosis = diagnose(plan, samples, device)
    if findings.metrics["sqnr_db"] < POOR_SQNR_DB:
        is_the_runtimes = findings.details.get("departure", {}).get("simulated_db", 0) >= POOR_SQNR_DB
        why = "The simulation is above that, so look to the runtime." if is_the_runtimes else causes(diagnosis)
        findings.warnings.append(
            f"The result is {findings.metrics['sqnr_db']:.1f} dB from float, under the {POOR_SQNR_DB:.0f} dB at which "
            f"a model usually keeps its accuracy. {why}"
        )
    findings.details["model_sha256"] = file_digest(exported)
    for output, names in judged_tensors(plan.model.ir).items():
        if names != [output]:
            findings.notes.append(f"{output} is an integer, random or variable in length: judged at {some_of(names)}.")
    return Findings.merged(findings, structure, diagnosis)


def _check_structure(
    plan: Plan, target: Target, exported: Path, samples: Samples, device: torch.device | str
) -> Findings:
    model, feed = read_model(exported), next(samples.take([0]).batches()).inputs
    check_rules(model, target)
    parts = [Findings(notes=[what_ran(target)]), compare_steps(plan, model, samples, device)]
    if target.fuses_in_onnxruntime:
        parts.append(check_kernels(plan, target, exported, feed))
    elif target.runtime == "openvino" and has_own_runtime(target):
        parts.append(openvino.check_kernels(plan, exported, feed))
    return Findings.merged(*parts)


def _compare(
    plan: Plan,
    target: Target,
    source: SourceModel,
    exported: Path,
    samples: Samples,
    evaluation: EvalSettings,
    device: torch.device | str,
) -> Findings:
    names = judged_names(plan.model.ir)
    run_float, run_exported = float_runner(plan.model, source), exported_runner(plan.model, target, exported)
    fidelity, simulation = Fidelity(names), _SimulationCheck(plan, names, device)
    answers = Answers(source.interface, samples, evaluation, names)
    for batch in tracked_batches(samples, "Verifying"):
        reference, result = run_float(batch.inputs), run_exported(batch.inputs)
        fidelity.add(reference, result, batch)
        simulation.add(reference, result, batch)
        answers.add(reference, result, batch)
    metrics = {"sqnr_db": fidelity.sqnr_db, "cosine": fidelity.tensors[fidelity.worst].cosine}
    has_signal = any(item.signal for item in fidelity.tensors.values())
    closeness = Findings(metrics, [] if has_signal else [_NO_SIGNAL], details={"has_signal": has_signal})
    return Findings.merged(closeness, simulation.findings(target, can_saturate(plan, target)), answers.findings())


class _SimulationCheck:
    def __init__(self, plan: Plan, names: list[str], device: torch.device | str) -> None:
        self._executor = TorchExecutor(plan, device)
        self._promised, self._delivered, self._match = Fidelity(names), Fidelity(names), Fidelity(names)
        self._seen = 0

    @torch.no_grad()
    def add(self, reference: Mapping[str, Any], result: Mapping[str, Any], batch: Batch) -> None:
        if self._seen >= _SAMPLES_TO_SIMULATE:
            return
        self._seen += batch.count
        simulated = self._executor.run(batch.inputs, self._match.names)
        self._promised.add(reference, simulated, batch)
        self._delivered.add(reference, result, batch)
        self._match.add(simulated, result, batch)

    def findings(self, target: Target, may_saturate: bool) -> Findings:
        findings = Findings({"simulation_sqnr_db": self._match.sqnr_db})
        promised, delivered = self._promised.sqnr_db, self._delivered.sqnr_db
        figures = f"{delivered:.1f} dB at {self._delivered.worst} where the simulation gives {promised:.1f} dB"
        if delivered < min(promised - _TOLERATED_DEPARTURE_DB, _FLOAT_NOISE_DB):
            findings.details["departure"] = {"file_db": delivered, "simulated_db": promised}
        if may_saturate and delivered < promised - _NOTICEABLE_SATURATION_DB:
            findings.details["saturation_remedy"] = remedy_for(target)
            findings.warnings.append(
                f"This processor has no VNNI, and its 8-bit kernels saturate: the file gives {figures}. "
                f"To serve on such processors, use {remedy_for(target)}."
            )
        elif "departure" in findings.details:
            findings.warnings.append(f"End to end, the file gives {figures}.")
        return findings
