"""`train.loss`: the user's criterion, called as in a PyTorch loop."""

import copy
import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from quantmill import ops
from quantmill.data import Batch
from quantmill.data.nested import mapped
from quantmill.errors import InputError
from quantmill.plugins import bind, blamed_on, display_name, resolve

_WIDENED = {"f": np.float32, "i": np.int64}  # As torch's criteria take them.


class OwnLoss:
    def __init__(self, choice: Mapping[str, Any], device: torch.device) -> None:
        self._what, found = f"train.loss={display_name(choice['_target_'])}", resolve("train.loss", choice["_target_"])
        with blamed_on(self._what):
            if isinstance(found, type):
                found = function = bind("train.loss", choice)()
            else:
                function = bind("train.loss", choice)
            if isinstance(found, torch.nn.Module):  # It may hold class weights, and is the user's to keep.
                function, found = copy.deepcopy(found).to(device), found.forward
        self._function: Callable[..., Any] = function
        self.is_from_torch = getattr(found, "__module__", "").startswith("torch.nn.")  # So it has no Python state.
        signature = inspect.signature(lambda outputs, labels: None)
        with suppress(ValueError):  # A built-in may have no signature.
            signature = inspect.signature(found if isinstance(function, torch.nn.Module) else function)
        self.takes_teacher = "teacher" in signature.parameters
        try:
            signature.bind("outputs", "labels", **({"teacher": None} if self.takes_teacher else {}))
        except TypeError as error:
            raise InputError(
                f"{self._what} cannot be called as loss(outputs, labels): {error}. Give it those two arguments, "
                "and a third named teacher if it needs the float model's outputs."
            ) from None

    def __call__(
        self, student: Mapping[str, Any], labels: Any, teacher: Mapping[str, Any] | None, batch: Batch
    ) -> torch.Tensor:
        """Return the mean over the batch. `batch` says how many of its rows are real."""
        more = {} if teacher is None else {"teacher": _as_a_module_returns(teacher, batch)}
        if self.is_from_torch and len(student) > 1:
            raise InputError(
                f"{self._what} takes one output, and the model has several: {', '.join(student)}. "
                "Give a function of your own, which gets them as a tuple."
            )
        with blamed_on(self._what):
            loss = self._function(_as_a_module_returns(student, batch), labels, **more)
        if not isinstance(loss, torch.Tensor) or not loss.is_floating_point() or not loss.numel():
            raise InputError(f"{self._what} returned a {type(loss).__name__}. Return a floating-point torch tensor.")
        if torch.is_grad_enabled() and not loss.requires_grad and any(map(_has_gradient, student.values())):
            raise InputError(f"{self._what} has no gradient. Compute it from the outputs, with torch's operations.")
        return loss.float().mean()


def labels_of(batch: Batch, device: torch.device | str = "cpu") -> Any:
    """Return a tensor with a row for each sample or, where the labels do not stack, a list."""
    if batch.labels is None:
        return None
    labels = list(batch.labels) if batch.labels.dtype == object else batch.labels
    return mapped(lambda array: _tensor(array, device), labels)


def _tensor(array: np.ndarray | None, device: torch.device | str) -> Any:
    if array is None or array.dtype.kind == "U":
        return array if array is None else array.tolist()
    return ops.to_torch(array.astype(_WIDENED.get(array.dtype.kind, array.dtype))).to(device)


def _as_a_module_returns(outputs: Mapping[str, Any], batch: Batch) -> Any:
    values = [batch.trim(value) for value in outputs.values()]
    values = [value.float() if getattr(value, "dtype", None) is torch.bfloat16 else value for value in values]
    return values[0] if len(values) == 1 else tuple(values)


def _has_gradient(output: Any) -> bool:
    return isinstance(output, torch.Tensor) and output.requires_grad
