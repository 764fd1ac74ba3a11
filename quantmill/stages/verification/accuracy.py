"""The exported file against the float model, and against the simulation."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from quantmill.data import Batch, Samples, make_scorer
from quantmill.executor import TorchExecutor
from quantmill.graph import SourceModel
from quantmill.graph.judged import judged_names, judged_tensors
from quantmill.graph.weights import read_model
from quantmill.quantization import Plan
from quantmill.runtime import Runner, open_session, runner_of
from quantmill.settings import EvalSettings, Target
from quantmill.stages.batches import tracked_batches
from quantmill.stages.fidelity import Fidelity
from quantmill.stages.findings import Findings, some_of
from quantmill.stages.verification.diagnosis import diagnose
from quantmill.stages.verification.kernels import check_kernels
from quantmill.stages.verification.sessions import session_exposing

_POOR_SQNR_DB = 20.0
_SAMPLES_TO_SIMULATE = 16
# Kernels differ from the simulation by a step here and there, which moves the error about but does not double it.
_TOLERATED_DEPARTURE_DB = 3.0
_FLOAT_NOISE_DB = 60.0


def verify(
    plan: Plan,
    target: Target,
    source: SourceModel,
    exported: Path,
    samples: Samples,
    evaluation: EvalSettings,
    device: torch.device | str = "cpu",
) -> Findings:
    kernels = check_kernels(plan, exported) if target.integer_kernels else Findings()
    findings = _compare(plan, source, exported, samples, evaluation, device)
    if findings.metrics["sqnr_db"] < _POOR_SQNR_DB:
        findings.warnings.append(
            f"The result is {findings.metrics['sqnr_db']:.1f} dB from float, under the {_POOR_SQNR_DB:.0f} dB at which "
            f"a model usually keeps its accuracy. {diagnose(plan, samples, device)} "
            "Keep those in float with overrides, use more bits, or train."
        )
    for output, names in judged_tensors(plan.model.ir).items():
        if names != [output]:
            findings.notes.append(f"{output} is an integer, random or variable in length: judged at {some_of(names)}.")
    return Findings.merged(findings, kernels)


def _compare(
    plan: Plan,
    source: SourceModel,
    exported: Path,
    samples: Samples,
    evaluation: EvalSettings,
    device: torch.device | str,
) -> Findings:
    names = judged_names(plan.model.ir)
    run_float, run_exported = _runners(plan, source, exported, names)
    fidelity, simulation = Fidelity(names), _SimulationCheck(plan, names, device)
    answers = _Answers(source, samples, evaluation)
    for batch in tracked_batches(samples, "Verifying"):
        reference, result = run_float(batch.inputs), run_exported(batch.inputs)
        fidelity.add(reference, result, batch)
        simulation.add(reference, result, batch)
        answers.add(reference, result, batch)
    metrics = {"sqnr_db": fidelity.sqnr_db, "cosine": fidelity.tensors[fidelity.worst].cosine}
    return Findings.merged(Findings(metrics), simulation.findings(), answers.findings())


def _runners(plan: Plan, source: SourceModel, exported: Path, names: list[str]) -> list[Runner]:
    inner = [name for name in names if name not in {output.name for output in source.interface.outputs}]
    if not inner:
        return [runner_of(open_session(path)) for path in (source.path, exported)]
    return [runner_of(session_exposing(model, inner)) for model in (plan.model.ir, read_model(exported))]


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

    def findings(self) -> Findings:
        findings = Findings({"simulation_sqnr_db": self._match.sqnr_db})
        promised, delivered = self._promised.sqnr_db, self._delivered.sqnr_db
        if delivered < min(promised - _TOLERATED_DEPARTURE_DB, _FLOAT_NOISE_DB):
            findings.warnings.append(
                f"ONNX Runtime gives {delivered:.1f} dB at {self._delivered.worst} where the simulation gives "
                f"{promised:.1f} dB. One known cause is an x86 processor without VNNI, whose 8-bit kernels saturate."
            )
        return findings


class _Answers:
    """The task's score for both models, and how often their first outputs name the same winner."""

    def __init__(self, source: SourceModel, samples: Samples, evaluation: EvalSettings) -> None:
        self._output = source.interface.outputs[0].name
        self._scorers = [make_scorer(evaluation, samples, source.interface) for _ in ("float", "quantized")]
        self._same = self._total = 0

    def add(self, reference: Mapping[str, Any], result: Mapping[str, Any], batch: Batch) -> None:
        for scorer, outputs in zip(self._scorers, (reference, result), strict=True):
            if scorer is not None:
                scorer.update(outputs, batch)
        expected, actual = (_winners(outputs[self._output], batch) for outputs in (reference, result))
        if expected is not None and actual is not None and expected.shape == actual.shape:
            self._same += int((expected == actual).sum())
            self._total += expected.size

    def findings(self) -> Findings:
        findings = Findings({"agreement": 100 * self._same / self._total} if self._total else {})
        for prefix, scorer in zip(("float_", ""), self._scorers, strict=True):
            if scorer is not None:
                findings.score_name = scorer.name
                scores = scorer.result()
                findings.metrics |= {prefix + name: value for name, value in scores.items() if math.isfinite(value)}
        return findings


def _winners(output: Any, batch: Batch) -> np.ndarray | None:
    if not isinstance(output, np.ndarray):
        return None
    if output.dtype.kind != "f":
        return np.asarray(batch.trim(output))
    return batch.trim(output).argmax(-1) if output.ndim in (2, 3) and output.shape[-1] > 1 else None
