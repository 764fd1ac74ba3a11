"""What the flat delegates share: the plan learns of their parameters only when it is evaluated."""

from collections.abc import Iterable, Mapping
from typing import Self

import torch
from torch import Tensor

from quantmill.executor import TorchQuantizeDelegate
from quantmill.quantization import QuantableVariable, State, TensorQuantizationConfig

Variables = Mapping[TensorQuantizationConfig, QuantableVariable]

MIN_SHARE_OF_START = 1e-4  # Keeps a scale positive.


class FlatDelegate(TorchQuantizeDelegate):
    def __init__(self, variables: Variables) -> None:
        super().__init__()
        self.variables = variables
        self._start_encodings = {config: config.encoding() for config in variables if config.state is State.ACTIVATED}
        self._start_parameters = [(item, item.plan.tuned.get(item.name)) for item in variables.values()]

    def forward(self, tensor: Tensor, config: TensorQuantizationConfig) -> Tensor:
        return self.learning(tensor, config) if self.training else config.fake_quantize(tensor)

    def learning(self, tensor: Tensor, config: TensorQuantizationConfig) -> Tensor:
        """Return the fake-quantized tensor, with gradients for the flat parameters."""
        raise NotImplementedError

    def write_to_plan(self) -> None:
        raise NotImplementedError

    def train(self, mode: bool = True) -> Self:
        if not mode:
            self.finalize()
        return super().train(mode)

    @torch.no_grad()
    def finalize(self) -> None:
        self.write_to_plan()

    def withdraw(self) -> None:
        for config, encoding in self._start_encodings.items():
            config.activate(*encoding)
        for variable, start in self._start_parameters:
            if start is None:
                variable.plan.tuned.pop(variable.name, None)
            else:
                variable.plan.tuned[variable.name] = start

    def hold(self, **constants: Tensor) -> None:
        """Keep tensors that follow to the device, and that no checkpoint needs."""
        for name, tensor in constants.items():
            self.register_buffer(name, tensor, persistent=False)


def joined(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().float().cpu().flatten() for tensor in tensors])


def parts(flat: Tensor, shapes: Iterable[torch.Size]) -> list[Tensor]:
    """Undo `joined`, with views."""
    shapes = list(shapes)
    return [part.view(shape) for part, shape in zip(flat.split([s.numel() for s in shapes]), shapes, strict=True)]
