"""The float model and the exported file as they are run to be compared."""

from pathlib import Path

from quantmill.graph import PreparedModel, SourceModel
from quantmill.graph.judged import judged_names
from quantmill.graph.weights import read_model
from quantmill.runtime import Runner, blaming_samples, open_session, runner_of
from quantmill.settings import Target
from quantmill.stages.verification.runtimes import has_own_runtime, is_served_here, runner_exposing
from quantmill.stages.verification.sessions import session_exposing


def float_runner(model: PreparedModel, source: SourceModel) -> Runner:
    inner = _judged_inside(model)
    return blaming_samples(runner_of(session_exposing(model.ir, inner) if inner else open_session(source.path)))


def exported_runner(model: PreparedModel, target: Target, exported: Path) -> Runner:
    """A file for other hardware must not be blamed for the shortcuts that ONNX Runtime takes on this one."""
    inner, exact = _judged_inside(model), not is_served_here(target)
    if has_own_runtime(target):
        return runner_exposing(target, exported, inner)
    if inner or exact:
        return runner_of(session_exposing(read_model(exported), inner, exact=exact))
    return runner_of(open_session(exported))


def _judged_inside(model: PreparedModel) -> list[str]:
    outputs = {value.name for value in model.ir.graph.outputs}
    return [name for name in judged_names(model.ir) if name not in outputs]
