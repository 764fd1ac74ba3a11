"""RNN, GRU and LSTM. The inputs of all steps are projected at once; only the recurrence is a loop."""

from collections.abc import Callable, Sequence
from typing import Literal

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional as F

from quantmill.ops.registry import Role, register_op

Direction = Literal["forward", "reverse", "bidirectional"]
Activation = Callable[[Tensor], Tensor]
# From one step's projected input and the states to the next states, the hidden one first.
Cell = Callable[[Tensor, Sequence[Tensor]], Sequence[Tensor]]

_ROLES = Role.DATA, Role.WEIGHT, Role.WEIGHT, Role.DATA, Role.INDEX
_ACTIVATIONS: dict[str, Activation] = {
    "relu": torch.relu,
    "sigmoid": torch.sigmoid,
    "softplus": F.softplus,
    "softsign": F.softsign,
    "tanh": torch.tanh,
}
_PARAMETRIZED: dict[str, Callable[[float, float], Activation]] = {
    "affine": lambda alpha, beta: lambda x: alpha * x + beta,
    "hardsigmoid": lambda alpha, beta: lambda x: (alpha * x + beta).clamp(0, 1),
    "scaledtanh": lambda alpha, beta: lambda x: alpha * torch.tanh(beta * x),
}


def _has_known_activations(node: ir.Node) -> bool:
    names = [name.lower() for name in node.attributes.get_strings("activations", ())]
    given = min(len(node.attributes.get_floats(key, ())) for key in ("activation_alpha", "activation_beta"))
    if node.op_type == "RNN" and given:  # The runtime pairs its parameters with activations by position instead.
        return False
    return set(names) <= {*_ACTIVATIONS, *_PARAMETRIZED} and sum(name in _PARAMETRIZED for name in names) <= given


@register_op("RNN", *_ROLES, weight_axis=1, handles=_has_known_activations)
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = ("Tanh",) * 2,
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int = 0,
    layout: int = 0,
) -> tuple[Tensor, ...]:
    functions = _functions(activations, activation_alpha, activation_beta)

    def cell(side: int) -> Cell:
        f, recurrence = _clipped(functions[side], clip), r[side].T
        return lambda projected, states: [f(torch.addmm(projected, states[0], recurrence))]

    return _unroll(cell, x, w, r, _summed_bias(b), lengths, [initial_h], direction, layout)


@register_op("GRU", *_ROLES, weight_axis=1, handles=_has_known_activations)
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = ("Sigmoid", "Tanh") * 2,
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> tuple[Tensor, ...]:
    functions = _functions(activations, activation_alpha, activation_beta)
    widths = [2 * r.shape[2], r.shape[2]]
    input_bias, state_bias = (r.new_zeros(len(r), 2 * r.shape[1]) if b is None else b).chunk(2, 1)

    def cell(side: int) -> Cell:
        f, g = (_clipped(function, clip) for function in functions[2 * side : 2 * side + 2])
        (gate_r, new_r), (gate_b, new_b) = r[side].split(widths), state_bias[side].split(widths)

        def step(projected: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
            (h,), (gate_x, new_x) = states, projected.split(widths, 1)
            update, reset = f(gate_x + F.linear(h, gate_r, gate_b)).chunk(2, 1)
            new_h = reset * F.linear(h, new_r, new_b) if linear_before_reset else F.linear(reset * h, new_r, new_b)
            return [torch.lerp(g(new_x + new_h), h, update)]

        return step

    return _unroll(cell, x, w, r, input_bias, lengths, [initial_h], direction, layout)


@register_op("LSTM", *_ROLES, weight_axis=1, handles=_has_known_activations)
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = ("Sigmoid", "Tanh", "Tanh") * 2,
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: int = 0,
) -> tuple[Tensor, ...]:
    functions = _functions(activations, activation_alpha, activation_beta)

    def cell(side: int) -> Cell:
        f, g, squash = functions[3 * side : 3 * side + 3]
        f, g = _clipped(f, clip), _clipped(g, clip)
        recurrence, peeks = r[side].T, None if peepholes is None else peepholes[side].chunk(3)

        def gate(total: Tensor, which: int, c: Tensor) -> Tensor:
            return f(total if peeks is None else total + peeks[which] * c)

        def step(projected: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
            h, c = states
            into, out, forget, new = torch.addmm(projected, h, recurrence).chunk(4, 1)
            into = gate(into, 0, c)
            c = (1 - into if input_forget else gate(forget, 2, c)) * c + into * g(new)
            return [gate(out, 1, c) * squash(c), c]

        return step

    return _unroll(cell, x, w, r, _summed_bias(b), lengths, [initial_h, initial_c], direction, layout)


def _functions(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Activation]:
    parameters = zip(alphas, betas, strict=False)
    lowercase = [name.lower() for name in names]
    return [_ACTIVATIONS.get(name) or _PARAMETRIZED[name](*next(parameters)) for name in lowercase]


def _clipped(function: Activation, bound: float | None) -> Activation:
    return function if bound is None else lambda x: function(x.clamp(-bound, bound))


def _summed_bias(b: Tensor | None) -> Tensor | None:
    return None if b is None else torch.add(*b.chunk(2, 1))


def _unroll(
    cell: Callable[[int], Cell],
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    initial: Sequence[Tensor | None],
    direction: Direction,
    batch_first: int,
) -> tuple[Tensor, ...]:
    """Return the hidden state at every step, then each final state."""
    if batch_first:
        x, initial = x.transpose(0, 1), [None if state is None else state.transpose(0, 1) for state in initial]
    alive = None if lengths is None else (torch.arange(len(x), device=x.device)[:, None] < lengths)[..., None]
    sides = []
    for side in range(len(w)):
        states = [x.new_zeros(x.shape[1], r.shape[2]) if state is None else state[side] for state in initial]
        projected = F.linear(x, w[side], None if bias is None else bias[side])
        sides.append(_sweep(cell(side), projected, states, alive, backwards=side == 1 or direction == "reverse"))
    y, *finals = (torch.stack(parts) for parts in zip(*sides, strict=True))
    if batch_first:
        return y.permute(2, 1, 0, 3), *(state.transpose(0, 1) for state in finals)
    return y.transpose(0, 1), *finals


def _sweep(
    step: Cell, projected: Tensor, states: Sequence[Tensor], alive: Tensor | None, *, backwards: bool
) -> list[Tensor]:
    order = -1 if backwards else 1
    hidden = []
    for time, item in list(enumerate(projected.unbind()))[::order]:
        stepped = step(item, states)
        if alive is not None:
            stepped = [torch.where(alive[time], new, old) for new, old in zip(stepped, states, strict=True)]
        states = stepped
        hidden.append(states[0])
    y = torch.stack(hidden[::order]) if hidden else projected.new_zeros(0, *states[0].shape)
    if alive is None:
        return [y, *states]
    return [y * alive, *(state * alive.any(0) for state in states)]
