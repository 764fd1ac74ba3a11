"""All biases as one parameter."""

from torch import Tensor, nn

from quantmill.quantization import TensorQuantizationConfig
from quantmill.stages.training.flat.base import FlatDelegate, Variables, joined, parts
from quantmill.stages.training.lsq import bias_step


class FlatBiases(FlatDelegate):
    """They train unrounded, as an int32 step is far below the other errors."""

    steps: Tensor

    def __init__(self, variables: Variables, is_trainable: bool) -> None:
        super().__init__(variables)
        values = [variable.value for variable in variables.values()]
        self._shapes = [value.shape for value in values]
        self.bias = nn.Parameter(joined(values), requires_grad=is_trainable)
        self.hold(steps=joined(bias_step(value).expand_as(value) for value in values))

    def learning(self, tensor: Tensor, config: TensorQuantizationConfig) -> Tensor:
        return tensor

    def advance(self, progress: float) -> None:
        """The executor calls no delegate for a float bias, but reads each from the plan."""
        self._bind(self.bias)

    def step_sizes(self, weight_rate: float, scale_rate: float) -> list[Tensor | float]:
        return [weight_rate * self.steps] if self.bias.requires_grad else []

    def write_to_plan(self) -> None:
        self._bind(self.bias.detach())

    def _bind(self, flat: Tensor) -> None:
        for variable, bias in zip(self.variables.values(), parts(flat, self._shapes), strict=True):
            if self.bias.requires_grad:
                variable.plan.tuned[variable.name] = bias if flat is self.bias else bias.clone()
