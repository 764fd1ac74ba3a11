"""Reductions, running totals and rankings."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from quantmill.ops.conversion import integers, upcast
from quantmill.ops.registry import Role, register_op

# Reduces the given axes, and keeps them with size 1.
Reducer = Callable[[Tensor, list[int]], Tensor]


def _sum(x: Tensor, axes: list[int]) -> Tensor:
    return x.sum(axes, keepdim=True)


def _mean(x: Tensor, axes: list[int]) -> Tensor:
    return _real(x).mean(axes, keepdim=True) if x.numel() else _sum(x, axes)  # The runtime's mean of nothing is 0.


def _product(x: Tensor, axes: list[int]) -> Tensor:
    for axis in axes:
        x = x.prod(axis, keepdim=True)
    return x


def _max(x: Tensor, axes: list[int]) -> Tensor:
    return x.amax(axes, keepdim=True) if x.numel() else _filled(x, axes, _type_range(x)[0])


def _min(x: Tensor, axes: list[int]) -> Tensor:
    return x.amin(axes, keepdim=True) if x.numel() else _filled(x, axes, _type_range(x)[1])


def _filled(x: Tensor, axes: list[int], value: float) -> Tensor:
    return x.new_full([1 if axis in axes else size for axis, size in enumerate(x.shape)], value)


def _type_range(x: Tensor) -> tuple[float, float]:
    if x.is_floating_point():
        return -math.inf, math.inf
    return (False, True) if x.dtype == torch.bool else (torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)


def _real(x: Tensor) -> Tensor:
    return upcast(x) if x.is_floating_point() else x.double()


def _reduction(reducer: Reducer) -> Callable[..., Tensor]:
    def reduce(
        x: Tensor,
        axes_input: Tensor | None = None,
        *,
        axes: Sequence[int] = (),
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Tensor:
        chosen = axes if axes_input is None else integers(axes_input)
        if x.ndim == 0 or (noop_with_empty_axes and not chosen):
            # No axis goes, but the squares, logarithms and absolute values are still taken.
            return reducer(x.unsqueeze(0), [0]).squeeze(0).to(x.dtype)
        reduced = sorted({axis % x.ndim for axis in chosen or range(x.ndim)})
        y = reducer(x, reduced).to(x.dtype)
        return y if keepdims else y.squeeze(reduced)

    return reduce


_REDUCERS: dict[str, Reducer] = {
    "ReduceL1": lambda x, axes: _sum(x.abs(), axes),
    "ReduceL2": lambda x, axes: torch.linalg.vector_norm(_real(x), 2, axes, keepdim=True),
    "ReduceLogSum": lambda x, axes: _sum(_real(x), axes).log(),
    "ReduceLogSumExp": lambda x, axes: _real(x).logsumexp(axes, keepdim=True),
    "ReduceMax": _max,
    "ReduceMean": _mean,
    "ReduceMin": _min,
    "ReduceProd": _product,
    "ReduceSum": _sum,
    "ReduceSumSquare": lambda x, axes: _sum(x.square(), axes),
}
for _op_type, _reducer in _REDUCERS.items():
    register_op(_op_type, Role.DATA, Role.SHAPE, passive=_reducer in (_max, _min))(_reduction(_reducer))


@register_op("ArgMax")
def arg_max(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    if select_last_index:
        return x.shape[axis] - 1 - x.flip(axis).argmax(axis, bool(keepdims))
    return x.argmax(axis, bool(keepdims))


@register_op("ArgMin")
def arg_min(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    if select_last_index:
        return x.shape[axis] - 1 - x.flip(axis).argmin(axis, bool(keepdims))
    return x.argmin(axis, bool(keepdims))


@register_op("TopK", Role.DATA, Role.SHAPE, since=10)
def top_k(x: Tensor, k: Tensor, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Tensor, Tensor]:
    # Ties go to the lower index, which torch.topk does not promise; quantized scores tie often.
    indices = x.argsort(dim=axis, descending=bool(largest), stable=True).narrow(axis, 0, int(k)).contiguous()
    return x.gather(axis, indices), indices


@register_op("CumSum", Role.DATA, Role.SHAPE)
def cumulative_sum(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return _accumulate(torch.cumsum, 0, x, int(axis), exclusive, reverse)


@register_op("CumProd", Role.DATA, Role.SHAPE)
def cumulative_product(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return _accumulate(torch.cumprod, 1, x, int(axis), exclusive, reverse)


@register_op("LogCumSumExp")
def log_cumulative_sum_exp(x: Tensor, *, axis: int = 0) -> Tensor:
    return x.logcumsumexp(axis)


def _accumulate(
    function: Callable[[Tensor, int], Tensor], neutral: int, x: Tensor, axis: int, exclusive: int, reverse: int
) -> Tensor:
    terms = x.flip(axis) if reverse else x
    if exclusive:
        terms = torch.cat([_filled(x, [axis % x.ndim], neutral), terms], axis).narrow(axis, 0, x.shape[axis])
    y = function(terms, axis).to(x.dtype)
    return y.flip(axis) if reverse else y
