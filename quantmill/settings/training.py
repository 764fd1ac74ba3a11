"""The settings of quantization-aware training (QAT)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from quantmill.errors import InputError, require_choice, require_positive

# What each method does to weights and to activations.
_METHODS = {
    "none": ("none", "none"),
    "lsq": ("lsq", "lsq"),
    "pact": ("lsq", "pact"),
    "adaround": ("adaround", "lsq"),
}
_DELEGATES = {"weights": ["lsq", "adaround", "none"], "activations": ["lsq", "pact", "none"]}


@dataclass(frozen=True)
class TrainSettings:
    method: str = "none"
    steps: int | None = None  # For each block, and for the whole model. By default, more for fewer bits.
    epochs: float | None = None  # Passes over all the training samples, end to end, in place of steps.
    max_minutes: float | None = None
    weights: Any = None  # A delegate's name, or a map with _target_ and its arguments. By default, the method's.
    activations: Any = None
    loss: Any = None  # The user's criterion, in place of distillation: a dotted path, or a map with _target_.
    select: str = "auto"  # What the best state is chosen by.
    scope: str = "auto"
    drop: float = 0.0  # QDrop: the share of activations left in float in a step.
    batch_size: int = 8  # Of all processes together.
    processes: int = 1
    weight_rate: float = 0.002  # The learning rate of weights, in quantization steps.
    scale_rate: float = 0.003  # That of scales and clips, as a share of their size.
    clip_penalty: float = 0.3
    task_weight: float = 0.002
    augment: bool = True
    bfloat16: bool = True  # Where the hardware has it.
    cache_mb: int = 2048

    def __post_init__(self) -> None:
        require_choice("train.method", self.method, _METHODS)
        require_choice("train.scope", self.scope, ["auto", "model", "blocks", "both"])
        for name in ("steps", "epochs", "max_minutes", "batch_size", "processes", "weight_rate", "scale_rate"):
            if getattr(self, name) is not None:
                require_positive(f"train.{name}", getattr(self, name))
        for name in ("clip_penalty", "task_weight", "cache_mb"):
            if not 0 <= getattr(self, name) < float("inf"):
                raise InputError(f"train.{name} is {getattr(self, name)}. Give 0 or more.")
        if not 0 <= self.drop < 1:
            raise InputError(f"train.drop is {self.drop}. Give a share from 0 to under 1.")
        for kind, names in _DELEGATES.items():
            _check_delegate(f"train.{kind}", getattr(self, kind), names)
        if self.steps is not None and self.epochs is not None:
            raise InputError("train.steps and train.epochs both say how long to train. Set one of them to null.")
        require_choice("train.select", self.select, ["auto", "sqnr", "loss", "score"])
        self._check_loss()

    def _check_loss(self) -> None:
        if isinstance(self.loss, str):
            vars(self)["loss"] = {"_target_": self.loss}
        if self.loss is None:
            if self.select == "loss":
                raise InputError("train.select=loss needs a loss of your own. Add train.loss=my_module.my_loss.")
        elif not (isinstance(self.loss, Mapping) and isinstance(self.loss.get("_target_"), str)):
            raise InputError(f"train.loss cannot be {self.loss!r}. Give a dotted path, as in my_module.my_loss.")
        elif self.scope == "blocks":
            raise InputError("train.loss needs the model's outputs, which train.scope=blocks lacks. Use both or model.")

    @property
    def selects_by(self) -> str:
        return self.select if self.select != "auto" else "sqnr" if self.loss is None else "loss"

    def delegate(self, kind: str) -> str | Mapping[str, Any]:
        """Return what trains the "weights" or the "activations"."""
        return getattr(self, kind) or dict(zip(_DELEGATES, _METHODS[self.method], strict=True))[kind]

    def has_own_delegate(self) -> bool:
        return not all(isinstance(self.delegate(kind), str) for kind in _DELEGATES)


def _check_delegate(key: str, given: Any, names: list[str]) -> None:
    if isinstance(given, str):
        require_choice(key, given, names)
    elif given is not None and not (isinstance(given, Mapping) and isinstance(given.get("_target_"), str)):
        raise InputError(
            f"{key} cannot be {given!r}. Give one of {', '.join(names)}, or a class of your own, "
            "as in {_target_: my_module.MyDelegate}."
        )
