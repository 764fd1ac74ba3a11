"""The tensors on which a quantized model can fairly be compared with the float one."""

import onnx_ir as ir

from quantmill.graph.analysis.selections import Selections, is_float
from quantmill.graph.editor import is_op
from quantmill.graph.nodes import name_of

_SATURATING = ("Sigmoid", "Softmax")
_RESHAPING = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")


def compared_tensors(model: ir.Model) -> dict[str, list[str]]:
    """Map each output to itself, or for an integer to the float tensors before it, and to what its selections read.

    They are comparable only while `selections.held_names` are held. An output that no layer feeds is left out,
    unless all are such.
    """
    selections = Selections(model)
    flow, unstable = selections.flow, selections.unstable() | selections.held

    def is_comparable(value: ir.Value) -> bool:
        return is_float(value) and value not in unstable and value.graph is model.graph

    made = (value for node in model.graph for value in node.outputs)
    in_order = [value for value in made if value in selections.learned and is_comparable(value)]
    compared = {}
    for output in model.graph.outputs:
        held = selections.held if output in selections.dependents else ()
        before = flow.upstream([output, *held], lambda edge: not is_comparable(edge.target))
        compared[name_of(output)] = [name_of(value) for value in in_order if value in before]
    fed = {output: names for output, names in compared.items() if names}
    # Failing all else, an output that is not comparable in theory may still be so in practice.
    return fed or {name_of(value): [name_of(value)] for value in model.graph.outputs}


def compared_names(model: ir.Model) -> list[str]:
    return list(dict.fromkeys(name for names in compared_tensors(model).values() for name in names))


def between_selections(model: ir.Model) -> set[str]:
    """Return the compared tensors that follow one selection and are compared only because another consumes them.

    A held selection may not fit the quantized values, as the bin of a spline does not once its edges have moved. That
    can give NaNs here which the served file never computes, and which the next held selection keeps from the outputs.
    """
    selections = Selections(model)
    if not selections.chosen:
        return set()
    served = selections.flow.upstream(model.graph.outputs, lambda edge: edge.target not in selections.held)
    has_float_output = any(map(is_float, model.graph.outputs))
    between = selections.flow.downstream(selections.chosen) - served if has_float_output else set()
    return set(map(name_of, between)).intersection(compared_names(model))


def fitted_names(model: ir.Model) -> list[str]:
    """Return the targets of a distillation loss: the compared tensors, with logits in place of probabilities.

    Probabilities saturate, so a few samples say almost nothing about them.
    """
    values = {name_of(value): value for node in model.graph for value in node.outputs}
    left_out = between_selections(model)
    names = (name for name in compared_names(model) if name not in left_out)
    return list(dict.fromkeys(_logits_of(values.get(name)) or name for name in names))


def _logits_of(value: ir.Value | None) -> str | None:
    while value is not None and is_op(producer := value.producer(), *_SATURATING, *_RESHAPING):
        assert producer is not None
        value = producer.inputs[0]
        if value is not None and is_op(producer, *_SATURATING):
            return value.name
    return None
