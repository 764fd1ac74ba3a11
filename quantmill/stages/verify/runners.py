"""The float model and the exported file as they are run to be compared."""

import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path

from quantmill.backends import Backend, backend_of
from quantmill.graph import PreparedModel, SourceModel, save_onnx
from quantmill.graph.analysis.compared_tensors import compared_names
from quantmill.graph.analysis.selections import Selections, held_names, holding
from quantmill.graph.io.reader import read_model
from quantmill.ort_session import Runner, blaming_samples, open_session, runner_of
from quantmill.settings import Target
from quantmill.stages.verify.variants import exposing, make_inputs, session_exposing


def float_runner(
    model: PreparedModel, source: SourceModel, load_float: Callable[[], PreparedModel] | None = None
) -> Runner:
    """Its results also hold the judged tensors, the selections and the noise."""
    inner = _inside(model, [*compared_names(model.ir), *held_names(model.ir)])
    if not inner:
        return blaming_samples(runner_of(open_session(source.path)))
    return blaming_samples(runner_of(session_exposing((load_float() if load_float else model).ir, inner)))


def exported_runners(model: PreparedModel, target: Target, exported: Path) -> tuple[Runner, Runner | None]:
    """Return the file with the float model's selections and noise, and, if it makes selections, with its own.

    Both are fed the held values beside the inputs.
    """
    selections, inner = Selections(model.ir), _inside(model, compared_names(model.ir))
    held, noise = selections.held_names, selections.noise_names
    run_held = _open(model, backend_of(target), exported, inner, held)
    if held == noise:
        return run_held, None
    run, own = _open(model, backend_of(target), exported, [], noise), set(held) - set(noise)
    return run_held, lambda feed: run({name: value for name, value in feed.items() if name not in own})


def _open(model: PreparedModel, backend: Backend, exported: Path, inner: list[str], fed: list[str]) -> Runner:
    """A file for other hardware must not be blamed for the shortcuts that ONNX Runtime takes on this one."""
    exact = not backend.is_served_here()
    if not (inner or fed or exact):
        return backend.open(exported, 0)
    variant = read_model(exported)
    make_inputs(variant, model.ir, fed)
    if backend.has_own_runtime():
        folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        save_onnx(exposing(variant, inner), Path(folder.name, exported.name))
        run = backend.open(Path(folder.name, exported.name), 0)
        weakref.finalize(run, folder.cleanup)  # A runtime may read the file only when it first runs.
    else:
        run = runner_of(session_exposing(variant, inner, exact=exact))
    return lambda feed: holding(run(feed), feed, fed)


def _inside(model: PreparedModel, names: list[str]) -> list[str]:
    outputs = {value.name for value in model.ir.graph.outputs}
    return [name for name in names if name not in outputs]
