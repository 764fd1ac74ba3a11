"""The float model and the exported file as they are run to be compared."""

from collections.abc import Callable
from pathlib import Path

import onnx_ir as ir

from quantmill.graph import PreparedModel, SourceModel
from quantmill.graph.analysis.compared_tensors import compared_names
from quantmill.graph.analysis.selections import Selections, held_names, holding
from quantmill.graph.io.reader import read_model
from quantmill.ort_session import Runner, blaming_samples, open_session, runner_of
from quantmill.settings import Target
from quantmill.stages.verify.runtimes import has_own_runtime, is_served_here, open_runner, runner_of_variant
from quantmill.stages.verify.sessions import exposing, session_exposing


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
    run_held = _open(model, target, exported, inner, held)
    if held == noise:
        return run_held, None
    run, own = _open(model, target, exported, [], noise), set(held) - set(noise)
    return run_held, lambda feed: run({name: value for name, value in feed.items() if name not in own})


def _open(model: PreparedModel, target: Target, exported: Path, inner: list[str], fed: list[str]) -> Runner:
    """A file for other hardware must not be blamed for the shortcuts that ONNX Runtime takes on this one."""
    exact = not is_served_here(target)
    if not (inner or fed or exact):
        return open_runner(target, exported)
    variant = read_model(exported)
    _make_inputs(variant, model.ir, fed)
    if has_own_runtime(target):
        run = runner_of_variant(target, exposing(variant, inner))
    else:
        run = runner_of(session_exposing(variant, inner, exact=exact))
    return lambda feed: holding(run(feed), feed, fed)


def _make_inputs(model: ir.Model, source: ir.Model, names: list[str]) -> None:
    """Have the consumers of these values read graph inputs of the same names. `source` knows their types."""
    own, typed = ({value.name: value for node in item.graph for value in node.outputs} for item in (model, source))
    for name in names:
        fed = ir.Value(name=name, type=typed[name].type, shape=typed[name].shape)
        if (value := own.get(name)) is not None:
            for node, index in list(value.uses()):
                node.replace_input_with(index, fed)
            value.name = f"{name}_computed"
        model.graph.inputs.append(fed)


def _inside(model: PreparedModel, names: list[str]) -> list[str]:
    outputs = {value.name for value in model.ir.graph.outputs}
    return [name for name in names if name not in outputs]
