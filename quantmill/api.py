"""The stages chained in memory, with no Prefect, Hydra or MLflow."""

import gc
import logging
import os
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantmill.errors import InputError
from quantmill.gates import GateError, missed_gates, require_judgeable, score_sign, with_evidence
from quantmill.graph import load_model
from quantmill.input_files import stamp_inputs
from quantmill.inputs import Inputs, open_inputs
from quantmill.memory import OutOfMemoryError, watching_memory, with_batch_size, with_half_the_batch
from quantmill.outputs import check_output_dir, publish
from quantmill.quantization import Plan
from quantmill.reexport import settings_for_plan
from quantmill.settings import Settings, build, choice
from quantmill.settings.target_file import is_target_file, read_target_file, require_known_ops
from quantmill.settings.unused import dotted_keys, warn_of_unused
from quantmill.stages.calibration import calibrate, collect_statistics, needs_only_extremes, observed_tensors
from quantmill.stages.dispatch import dispatch
from quantmill.stages.export import MODEL_FILE, export, read_encodings
from quantmill.stages.refine import refine
from quantmill.stages.report import Run, TrainingCurves, render
from quantmill.stages.search import frozen, has_work, search
from quantmill.stages.training import fit_to_budget, train
from quantmill.stages.verification import (
    Findings,
    measure_latency,
    measure_size,
    uncalibrated_branches,
    unverified_branches,
    verify,
)
from quantmill.stages.verification.saturation import early_warning
from quantmill.storage import requiring_unchanged

_DEFAULT_CHOICES = {
    "target": "onnxruntime",
    "calibration": "auto",
    "refine": "auto",
    "search": "none",
    "train": "none",
    "verify": "auto",
}

_log = logging.getLogger("quantmill")


@dataclass(frozen=True)
class Result:
    model_path: Path
    metrics: dict[str, float]  # As in metrics.json.
    warnings: list[str]
    notes: list[str]


def quantize(model: Any, data: Any, *, eval: Any = None, **settings: Any) -> Result:
    """Quantize `model`, write the results to `output_dir` and return what was measured.

    `model` is a path, an `hf://` URI, an `onnx.ModelProto` or an `nn.Module`. `data` and `eval` are each a path, an
    array, or a map from input names to arrays. The other keywords are the command line's: a choice is its name
    (`train="lsq"`) or a map of its settings, and a dotted key is spelled with two underscores (`train__steps=100`).
    Bad input raises `InputError`. A missed gate raises `GateError` once the outputs are written.
    """
    objects = {"model": model, "data": data, "eval": eval}
    for name in ("model", "data"):
        if objects[name] is None:
            raise InputError(f"quantize() needs {name}, and got None.")
    paths = {name: value for name, value in objects.items() if isinstance(value, str | os.PathLike)}
    keywords = settings | {f"{name}__path": path for name, path in paths.items()}
    checked = _settings_from(keywords)
    if checked.placement.pools() or checked.model.name:
        raise InputError("placement and model.name need Prefect and MLflow. Use the command line, or leave them out.")
    output_dir = Path(checked.output_dir)
    check_output_dir(checked)
    warn_of_unused(dotted_keys({name.replace("__", "."): value for name, value in keywords.items()}), [checked])
    with tempfile.TemporaryDirectory(prefix="quantmill-", ignore_cleanup_errors=True) as temporary:
        workspace, exported = Path(temporary), Path(temporary, "export")
        exported.mkdir()
        stamps = stamp_inputs(checked, [workspace])
        inputs = open_inputs(checked, workspace, **{name: objects[name] for name in objects.keys() - paths.keys()})
        with requiring_unchanged({**stamps, **inputs.source.stamps}):
            require_judgeable(checked, inputs)
            plan, gains, checked, inputs = _make_plan_within_memory(inputs, checked)
            export(plan, checked.target, exported, checked.export)
            gc.collect()  # Graphs are cyclic, so the exported one would otherwise stay in memory beside the sessions.
            measured = _measure(plan, inputs, checked, exported / MODEL_FILE)
            findings = with_evidence(Findings.merged(measured, gains), inputs)
            missed = missed_gates(checked.gate, findings, score_sign(checked, inputs))
            in_memory = [name for name, value in objects.items() if value is not None and name not in paths]
            report = render(Run(findings, checked, missed, inputs.source, inputs.data, in_memory))
        publish(output_dir, exported, findings.metrics, checked, report)
    for warning in findings.warnings:
        if warning not in inputs.logged:
            _log.warning("%s", warning)
    result = Result(output_dir / MODEL_FILE, findings.metrics, findings.warnings, [*plan.model.notes, *findings.notes])
    if missed:
        raise GateError("\n".join(missed), result)
    return result


def _settings_from(keywords: Mapping[str, Any]) -> Settings:
    values: dict[str, Any] = {}
    # Whole sections go first, so that single keys can amend them.
    for keyword, value in sorted((_DEFAULT_CHOICES | dict(keywords)).items(), key=lambda item: "__" in item[0]):
        *sections, key = keyword.replace("__", ".").split(".")
        holder = values
        for section in sections:
            if not isinstance(holder.setdefault(section, {}), Mapping):
                raise InputError(f"There is no setting {keyword}: {section} is not a section.")
            holder[section] = dict(holder[section])  # A copy, as the map may be the caller's.
            holder = holder[section]
        if keyword == "target" and is_target_file(value):
            value = read_target_file(value)
        holder[key] = choice(key, value) if keyword in _DEFAULT_CHOICES and isinstance(value, str) else value
    settings = build(Settings, values)
    require_known_ops(settings.target)
    settings.output_dir = os.path.expanduser(settings.output_dir)  # noqa: PTH111 (pathlib raises on an unknown user)
    if settings.export.encodings is not None:
        settings.export.encodings = os.path.expanduser(settings.export.encodings)  # noqa: PTH111
    return settings


def _make_plan_within_memory(inputs: Inputs, settings: Settings) -> tuple[Plan, Findings, Settings, Inputs]:
    while True:
        try:
            return *_make_plan(inputs, settings), inputs
        except OutOfMemoryError as error:
            stage = str(error)  # The stage's tensors are freed only once the exception is gone.
        settings = with_half_the_batch(settings, stage)
        inputs = with_batch_size(inputs, settings.data.batch_size)


def _make_plan(inputs: Inputs, settings: Settings) -> tuple[Plan, Findings, Settings]:
    """The settings come back with what the clock decided, for config.yaml."""
    if settings.export.encodings is not None:
        plan = read_encodings(Path(settings.export.encodings), inputs.source.interface, settings.target)
        return plan, Findings(), settings_for_plan(plan, settings)
    data, device = inputs.data, inputs.device
    model = load_model(inputs.source, inputs.probe, inputs.probe_results)
    plan = dispatch(model, settings.target, settings.precision, settings.early_overrides)
    if warning := early_warning(settings.target, lambda: plan):
        _log.warning("%s", warning)
    extremes_only = needs_only_extremes(settings.calibration)
    with watching_memory("calibrate"):
        statistics = collect_statistics(model, observed_tensors(plan), data.calibration, device, extremes_only)
        plan = calibrate(plan, statistics, settings.calibration, data.select, device)
    gains = Findings()
    if settings.refine.method != "none":
        with watching_memory("refine"):
            plan, gains = refine(plan, statistics, settings, data, device)
    if has_work(settings, gains):
        with watching_memory("search"):
            plan, found = search(plan, gains, settings, inputs.source, data, device)
        settings, gains = frozen(settings, found), Findings.merged(gains, found)
    if settings.train.method != "none":
        with watching_memory("train"):
            settings.train = fit_to_budget(plan, data.fit, data.select, settings.train, device)
            curves = TrainingCurves()
            plan = train(plan, data.fit, data.select, settings.train, settings.seed, device, curves.add)
            gains = Findings.merged(gains, curves.findings())
    return plan, gains, settings


def _measure(plan: Plan, inputs: Inputs, settings: Settings, exported: Path) -> Findings:
    source, samples = inputs.source, inputs.data.verify
    size = Findings.merged(
        measure_size(plan, source, exported), uncalibrated_branches(plan.model, inputs.data.calibration)
    )
    if settings.verify.method == "none":
        return size
    accuracy = verify(plan, settings.target, source, exported, samples, settings.eval, inputs.device)
    latency = measure_latency(source, exported, samples, settings.verify.threads, settings.target)
    return Findings.merged(accuracy, unverified_branches(plan.model, inputs.data, inputs.device), size, latency)
