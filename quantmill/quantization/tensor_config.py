"""How one input or output of one operation is quantized."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import torch

from quantmill.numerics import Policy, extremes, fake_quantize, scale_from_range
from quantmill.quantization.states import State


class TensorQuantizationConfig:
    """The number format, state, scale and zero point of one input or output of an op.

    Configs that share a scale form a group. Its root, `dominated_by`, owns the policy, the scale and the zero point.

    Args:
        id: A name that is unique within the plan.
        policy: The number format and granularity.
        fixed_range: The (low, high) that the op dictates, so that calibration does not observe the tensor.
    """

    def __init__(self, id: str, policy: Policy, fixed_range: tuple[float, float] | None = None) -> None:
        self.id = id
        self._policy = policy
        self.fixed_range = fixed_range
        self.may_be_dynamic = False  # Calibration may then choose so.
        self.state = State.INITIAL
        self.reason: str | None = None  # Why it stays in float.
        self.derived_from: tuple[TensorQuantizationConfig, ...] = ()
        self._parent: TensorQuantizationConfig | None = None
        self._scale: torch.Tensor | None = None
        self._offset: torch.Tensor | None = None

    def __repr__(self) -> str:
        return f"TensorQuantizationConfig({self.id!r}, {self.state.name})"

    @classmethod
    def in_float(cls, id: str, reason: str) -> Self:
        config = cls(id, Policy())
        config.keep_float(reason)
        return config

    @property
    def dominated_by(self) -> "TensorQuantizationConfig":
        """The root config, which owns the scale."""
        root = self
        while root._parent is not None:
            root = root._parent
        return root

    @property
    def policy(self) -> Policy:
        """Setting it changes the whole group and keeps the calibrated range. Another granularity needs `activate`."""
        shared, rounding = self.dominated_by._policy, self._policy.rounding
        return shared if shared.rounding is rounding else dataclasses.replace(shared, rounding=rounding)

    @policy.setter
    def policy(self, policy: Policy) -> None:
        root, old = self.dominated_by, self.policy
        root._policy, self._policy = dataclasses.replace(policy, rounding=root._policy.rounding), policy
        if root.state is not State.ACTIVATED or old.can_share_scale_with(policy):
            return
        if (old.axis, old.block_size, old.dynamic) != (policy.axis, policy.block_size, policy.dynamic):
            root.state, root._scale, root._offset = State.INITIAL, None, None
        elif not policy.dynamic and dataclasses.replace(old, pairs=policy.pairs) != policy:
            scale, offset = root.encoding()
            # A symmetric type's lowest value is a spare, which would widen the range at each change.
            lowest = max(old.qmin, -old.qmax) if old.symmetric else old.qmin
            root.activate(*scale_from_range((lowest - offset) * scale, (old.qmax - offset) * scale, policy))

    @property
    def scale(self) -> torch.Tensor | None:
        if not self.derived_from:
            return self.dominated_by._scale
        first, second = (source.scale for source in self.derived_from)
        return None if first is None or second is None else first.detach() * second.detach()

    @property
    def offset(self) -> torch.Tensor | None:
        """The zero point."""
        if not self.derived_from:
            return self.dominated_by._offset
        scale = self.scale
        return None if scale is None else torch.zeros_like(scale)

    zero_point = offset

    @property
    def rounds(self) -> bool:
        """Whether `fake_quantize` changes values: the state says so, and the group is calibrated."""
        return self.state.rounds and (self.policy.dynamic or self.scale is not None)

    def encoding(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the scale and the zero point. Raises ValueError before calibration."""
        scale, offset = self.scale, self.offset
        if scale is None or offset is None:
            raise ValueError(f"{self.id} has no scale. Calibrate it first.")
        return scale, offset

    def activate(self, scale: torch.Tensor | None = None, offset: torch.Tensor | None = None) -> None:
        """Set a root's scale and zero point (`offset`, 0 by default). A dynamic config takes neither."""
        if self._parent is not None or self.derived_from:
            raise ValueError(f"{self.id} does not own its scale. Set it on its `dominated_by`.")
        if (scale is None) != self.policy.dynamic:
            raise ValueError(f"{self.id} takes a scale if it is static, and none if it is dynamic.")
        if not all(part is None or isinstance(part, torch.Tensor) for part in (scale, offset)):
            raise TypeError(f"The scale and the zero point of {self.id} must be torch tensors.")
        self._scale = scale
        self._offset = torch.zeros_like(scale) if offset is None and scale is not None else offset
        self.state, self.reason = State.ACTIVATED, None

    def follow(self, other: "TensorQuantizationConfig", state: State) -> None:
        """Take the scale of `other`'s root from now on, as do all the configs that follow this one."""
        if state not in (State.PASSIVE, State.OVERLAPPED):
            raise ValueError(f"A config that borrows its scale is PASSIVE or OVERLAPPED, not {state.name}.")
        ancestor: TensorQuantizationConfig | None = other
        while ancestor is not None:
            if ancestor is self:
                raise ValueError(f"{self.id} cannot follow {other.id}: that makes a cycle.")
            ancestor = ancestor._parent
        root = other.dominated_by
        if root.state is State.FP32 or root.derived_from or not self.policy.can_share_scale_with(root.policy):
            raise ValueError(f"{self.id} and {root.id} have incompatible policies, so cannot share a scale.")
        self._parent, self.state, self._scale, self._offset = root, state, None, None

    def derive_from(self, activation: "TensorQuantizationConfig", weight: "TensorQuantizationConfig") -> None:
        """Use the product of two scales, as a bias does. It is computed on use, so it is never stale."""
        self.derived_from, self.state = (activation, weight), State.PASSIVE

    def keep_float(self, reason: str) -> None:
        """Leave the tensor unquantized. `reason` is saved in encodings.json."""
        self.state, self.reason, self._policy = State.FP32, reason, self.policy
        self.derived_from, self._parent, self._scale, self._offset = (), None, None, None

    def fake_quantize(self, tensor: torch.Tensor) -> torch.Tensor:
        """Quantize and dequantize, with a straight-through gradient."""
        if not self.rounds or tensor.numel() == 0:
            return tensor
        if self.policy.dynamic:
            scale, offset = scale_from_range(*extremes(tensor.detach(), self.policy), self.policy)
            return fake_quantize(tensor, scale, offset, self.policy)
        return fake_quantize(tensor, *self.encoding(), self.policy)

    def copy(self) -> Self:
        """Return a config with its own clone of the scale, and the same policy, state and links."""
        twin = copy.copy(self)
        if self._scale is not None and self._offset is not None:
            twin._scale, twin._offset = self._scale.detach().clone(), self._offset.detach().clone()
        return twin

    def relink(self, configs: Mapping[str, "TensorQuantizationConfig"]) -> None:
        """Point the links at the configs of the same id in `configs`, where there are such."""
        if self._parent is not None:
            self._parent = configs.get(self._parent.id, self._parent)
        self.derived_from = tuple(configs.get(source.id, source) for source in self.derived_from)

    def to_dict(self, *, arrays: bool = False) -> dict[str, Any]:
        """Return JSON-ready content. Links are ids, and only a root has a scale: a list, or with `arrays` NumPy's."""
        content: dict[str, Any] = {"id": self.id, "state": self.state.value}
        if self.state is State.FP32:
            return content | {"reason": self.reason}
        content["policy"] = self.policy.to_dict()
        if self.fixed_range is not None:
            content["fixed_range"] = list(self.fixed_range)
        if self.may_be_dynamic:
            content["may_be_dynamic"] = True
        if self._parent is not None:
            content["dominated_by"] = self.dominated_by.id
        if self.derived_from:
            content["derived_from"] = [source.id for source in self.derived_from]
        if self._scale is not None and self._offset is not None:
            parts = {"scale": self._scale, "offset": self._offset.int()}
            content |= {key: part.numpy(force=True) if arrays else part.tolist() for key, part in parts.items()}
        return content

    @classmethod
    def from_dicts(cls, contents: list[dict[str, Any]]) -> dict[str, "TensorQuantizationConfig"]:
        """Rebuild configs by id. Their links must stay among them."""
        configs = {content["id"]: cls._unlinked(content) for content in contents}
        for content in contents:
            config = configs[content["id"]]
            config._parent = configs[content["dominated_by"]] if "dominated_by" in content else None
            config.derived_from = tuple(configs[source] for source in content.get("derived_from", ()))
        return configs

    @classmethod
    def _unlinked(cls, content: dict[str, Any]) -> "TensorQuantizationConfig":
        if State(content["state"]) is State.FP32:
            return cls.in_float(content["id"], content["reason"])
        fixed_range = content.get("fixed_range")
        config = cls(content["id"], Policy.from_dict(content["policy"]), fixed_range and tuple(fixed_range))
        config.state, config.may_be_dynamic = State(content["state"]), content.get("may_be_dynamic", False)
        if "scale" in content:
            config._scale = torch.tensor(content["scale"], dtype=torch.float32)
            config._offset = torch.tensor(content["offset"], dtype=torch.float32)
        return config
