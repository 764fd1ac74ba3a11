"""How far training has moved the scales and clips."""

import torch

from quantmill.quantization import Plan


class ScaleDrift:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._start = self._sizes()

    def metrics(self) -> dict[str, float]:
        """Return the mean change since the start, as a share: of the weights' scales, and of the activations' clips."""
        return {
            name: float(torch.stack([(new / old - 1).abs().mean() for new, old in zip(now, start, strict=True)]).mean())
            for (name, now), start in zip(self._sizes().items(), self._start.values(), strict=True)
            if now
        }

    def _sizes(self) -> dict[str, list[torch.Tensor]]:
        sizes: dict[str, list[torch.Tensor]] = {"scale_change": [], "clip_change": []}
        for root, ports in self._plan.groups().items():
            if root.scale is not None:
                name = "scale_change" if any(port.value.is_initializer() for port in ports) else "clip_change"
                sizes[name].append(root.scale.detach().to("cpu", copy=True))
        return sizes
