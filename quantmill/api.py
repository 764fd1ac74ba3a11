"""The Python API: the pipeline in memory, with no Prefect, Hydra or MLflow."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from quantmill.backends import backend_of
from quantmill.chat.encodings import is_chat_output
from quantmill.chat.plan import read_plan
from quantmill.errors import InputError
from quantmill.findings import Findings
from quantmill.graph import save_onnx
from quantmill.graph.io.model_folder import is_chat_model, open_folder
from quantmill.graph.io.source import at_hub_commit
from quantmill.output_ownership import holds_several_graphs
from quantmill.pipeline import stages
from quantmill.pipeline.folder_inputs import require_room_to_mirror
from quantmill.pipeline.gates import require_measurable
from quantmill.pipeline.inputs import choose_device, open_inputs
from quantmill.pipeline.memory_runner import MemoryRunner
from quantmill.pipeline.outputs import check_output_dir
from quantmill.pipeline.publish import publish, require_gates
from quantmill.pipeline.runs import run_all
from quantmill.pipeline.state import RunState, run_stages
from quantmill.quantization import Plan
from quantmill.quantization.plan import ENCODINGS_FILE, Origin
from quantmill.result import Result
from quantmill.seq2seq.plan import read_encoder_plan
from quantmill.settings import Settings, TrainSettings, changed, with_pin
from quantmill.settings.keywords import settings_from_keywords
from quantmill.settings.model_path import chat_hint, is_model_folder
from quantmill.settings.placement import PlacementSettings
from quantmill.settings.saved_config import read_saved
from quantmill.settings.tracking import RunSettings
from quantmill.stages.export import read_encodings

_FIXED_BY_THE_PLAN = ("target", "precision", "overrides", "calibration", "refine", "search")
_NOT_FINALIZED = "The file lacks the latest training of this plan's to_module(). Call the module's finalize() first."
_NO_FLOAT_MODEL = (
    "The float model of this plan is not at hand, so the file was not verified. Give its path as model__path."
)


def quantize(model: Any, data: Any = None, *, eval: Any = None, **settings: Any) -> Result:
    """Quantize a model, verify the exported file and write it to `output_dir`.

    Args:
        model: A path, an `hf://` URI, an `onnx.ModelProto` or an `nn.Module`. A published model is its folder,
            or `hf://owner/repo`.
        data: Calibration samples: a path, an array, a map from input names to arrays, or a sequence of samples.
            A chat model needs none.
        eval: Samples to verify on, in the same forms. By default, a part of `data` is held out.
        **settings: Those of the command line. A choice is its name (`train="lsq"`) or a map of its settings, and a
            dotted key is spelled with two underscores (`train__steps=100`).

    Raises:
        InputError: The model, the data or a setting cannot be used.
        GateError: A gate is missed. The outputs are written, and its `result` is what would have been returned.
        VerificationError: The exported file does not compute what was simulated.
    """
    with _started(settings, dict(model=model, data=data, eval=eval), writes=True) as (state, workspace):
        state = run_all(state)
        if "plan" not in state.artifacts:  # Several graphs, whose plan is read from the files.
            return require_gates(publish(state))
        return _finish(state, _origin(state, workspace, Findings()))


def prepare(model: Any, data: Any, **settings: Any) -> Plan:
    """Run post-training quantization (PTQ): every stage before training. Nothing is written.

    Args:
        model: As for `quantize`.
        data: As for `quantize`.
        **settings: As for `quantize`. The plan keeps them for `export`.

    Returns:
        A calibrated and refined plan, to read, change, simulate with `TorchExecutor`, train and `export`.
    """
    if is_chat_model(model):
        raise InputError("prepare() takes no chat model, as its weights are never in memory together. Use quantize().")
    if is_model_folder(model) and open_folder(os.fspath(model)).generates:
        raise InputError("prepare() makes the plan of one graph, and this is an encoder and a decoder. Use quantize().")
    with _started(settings, dict(model=model, data=data), writes=False) as (state, workspace):
        state = run_stages(stages.stages_between(stages.read, stages.replan), state)
        return replace(state.plan, origin=_origin(state, workspace, state.findings))


def export(plan: Plan, data: Any, *, eval: Any = None, **settings: Any) -> Result:
    """Export a plan, verify the file against the float model and write it to `output_dir`.

    Args:
        plan: From `prepare`, `load_plan` or a result's `plan`, changed or not. It is left as it is.
        data: As for `quantize`. With the data and seed of `prepare`, the same samples are held out.
        eval: As for `quantize`.
        **settings: Changes to the plan's own, such as `output_dir` or `gate__min_sqnr_db`. With `train`, the plan is
            trained first. The target, the precision and the methods before training cannot change.

    Raises:
        InputError, GateError, VerificationError: As `quantize` does.
    """
    if not isinstance(plan, Plan) or plan.origin is None:
        raise InputError("export() needs a plan from prepare(), load_plan(), a module's finalize() or a result's plan.")
    if plan.origin.is_chat:
        raise InputError(
            "The plan of a chat model, or of an encoder and a decoder, is for reading and simulating. To change it, "
            "quantize with overrides."
        )
    origin, base = plan.origin, _for_new_data(plan.origin.settings)
    path, findings = settings.pop("model__path", None), origin.findings
    if plan._awaits_finalize:
        findings = Findings.merged(findings, Findings(warnings=[_NOT_FINALIZED]))
    with tempfile.TemporaryDirectory(prefix="quantmill-") as folder:
        if (model := path or origin.float_model) is None:
            # The plan's own graph still says what the inputs are, and how large the float file is.
            save_onnx(plan.model.ir, model := Path(folder, "model.onnx"))
            settings["verify"], findings = "none", Findings.merged(findings, Findings(warnings=[_NO_FLOAT_MODEL]))
        with _started(settings, dict(model=model, data=data, eval=eval), writes=True, base=base) as (state, _):
            if other := [name for name in _FIXED_BY_THE_PLAN if getattr(state.given, name) != getattr(base, name)]:
                raise InputError(f"The plan was made with another {other[0]}. Give that to prepare() instead.")
            if state.given.train.method != "none" and not origin.has_float_weights:
                raise InputError("A loaded plan has no float weights to train from. Train the plan of prepare().")
            given = state.given if path else replace(state.given, model=base.model)  # And not a temporary copy's path.
            in_memory = state.inputs.in_memory + ["model"] * (given.model.path is None)
            inputs = replace(state.inputs, has_float_weights=origin.has_float_weights, in_memory=in_memory)
            state = replace(state, given=given, inputs=inputs, findings=findings).with_plan(plan)
            state = state.passing(*stages.stages_between(stages.read, stages.replan))
            return _finish(run_stages(stages.stages_between(stages.budget, stages.latency), state), origin)


def load_plan(output_dir: str | os.PathLike[str]) -> Plan:
    """Read back the plan that a run exported.

    Args:
        output_dir: A folder with that run's model.onnx, encodings.json and config.yaml.

    Returns:
        The plan, with its weights as they were quantized. `export` verifies it against the config's `model.path`.
    """
    folder = Path(output_dir).expanduser()
    settings = read_saved(folder / "config.yaml")
    if holds_several_graphs(folder):
        plan = read_plan(folder) if is_chat_output(folder) else read_encoder_plan(folder, settings.target)
        return replace(plan, origin=Origin(settings, None, has_float_weights=False, is_chat=True))
    plan, path = read_encodings(folder / ENCODINGS_FILE, None, settings.target), settings.model.path
    is_at_hand = path is not None and (path.startswith("hf://") or Path(path).exists())
    plan.origin = Origin(settings, path if is_at_hand else None, has_float_weights=False)
    return plan


class _Workspace:
    """A temporary folder that lasts as long as a plan needs the float model in it."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="quantmill-"))
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)

    def clear_but_for(self, kept: Path | None) -> None:
        for folder in self.path.iterdir():
            if kept is None or folder not in kept.parents:
                shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _started(
    keywords: Mapping[str, Any], given: Mapping[str, Any], writes: bool, base: Settings | None = None
) -> Iterator[tuple[RunState, _Workspace]]:
    """`given` holds the model, the data and the evaluation data, each as a path or an object."""
    for name in ("model",) if is_model_folder(given["model"]) else ("model", "data"):
        if given[name] is None:
            raise InputError(f"quantmill needs {name}, and got None.{chat_hint(given['model'])}")
    paths = {name: value for name, value in given.items() if isinstance(value, str | os.PathLike)}
    settings = settings_from_keywords({**keywords, **{f"{name}__path": path for name, path in paths.items()}}, base)
    if settings.placement.pools() or settings.model.name or settings.run != RunSettings():
        raise InputError(
            "placement, model.name and run need Prefect and MLflow. Use the command line, or leave them out."
        )
    settings = with_pin(settings, at_hub_commit(settings.model.path))
    if writes:
        check_output_dir(settings, backend_of(settings.target).files)
    device, workspace, kept = choose_device(settings.device), _Workspace(), None
    try:
        inputs = open_inputs(settings, workspace.path, **{name: given[name] for name in given.keys() - paths.keys()})
        require_measurable(settings, inputs)
        if writes and inputs.folder is not None:
            require_room_to_mirror(inputs.folder, settings)
        kept = inputs.source.path
        yield RunState(MemoryRunner(workspace.path, device), settings, inputs), workspace
    finally:
        workspace.clear_but_for(kept)


def _finish(state: RunState, origin: Origin) -> Result:
    result = publish(state)
    vars(result)["plan"] = replace(state.plan, origin=origin)
    return require_gates(result)


def _origin(state: RunState, workspace: _Workspace, findings: Findings) -> Origin:
    return Origin(state.settings, str(state.inputs.source.path), state.inputs.has_float_weights, findings, workspace)


def _for_new_data(settings: Settings) -> Settings:
    """Drop what belonged to the run that made a plan, and not to the plan."""
    unset = dict.fromkeys(("model__name", "data__path", "eval__path", "export__encodings"))
    return changed(settings, placement=PlacementSettings(), run=RunSettings(), train=TrainSettings(), **unset)
