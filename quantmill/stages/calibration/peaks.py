"""The samples with the largest values in each channel of a tensor. They follow a rescaling with no new pass."""

from dataclasses import dataclass, replace

import torch

from quantmill.data import Batch

KEPT = 16


@dataclass(frozen=True)
class Peaks:
    """`values` is 2 x samples x channels, in falling order: the maxima, and the negated minima, each at least 0."""

    axis: int  # Of the channels: 1, or -1 for the last.
    values: torch.Tensor
    owners: torch.Tensor  # The number of each value's sample.
    count: int  # Of all samples. A batch counts as one where the tensor has no batch axis.

    @classmethod
    def of(cls, extremes: torch.Tensor, axis: int) -> "Peaks":
        """`extremes` are finite, and from `channel_extremes`."""
        owners = torch.arange(extremes.shape[1], dtype=torch.int32)[:, None].expand(extremes.shape)
        return cls(axis, extremes.clamp(min=0), owners, extremes.shape[1])._sorted()

    def __add__(self, other: "Peaks") -> "Peaks":
        if self.values.shape[2] != other.values.shape[2]:  # That axis varies, so it holds no channels.
            return self.pooled() + other.pooled()
        values, owners = (
            torch.cat([self.values, other.values], 1),
            torch.cat([self.owners, other.owners + self.count], 1),
        )
        return Peaks(self.axis, values, owners, self.count + other.count)._sorted()

    def divided(self, factors: torch.Tensor) -> "Peaks":
        return replace(self, values=self.values / factors)

    def pooled(self) -> "Peaks":
        """Return those of all channels as one."""
        index, values = self.owners.flatten(1).long(), self.values.flatten(1)
        by_owner = values.new_zeros(2, self.count).scatter_reduce(1, index, values, "amax")[:, :, None]
        owners = torch.arange(self.count, dtype=torch.int32)[:, None].expand(by_owner.shape)
        return Peaks(self.axis, by_owner, owners, self.count)._sorted()

    def _sorted(self) -> "Peaks":
        values, order = self.values.topk(min(KEPT, self.values.shape[1]), 1)
        return replace(self, values=values, owners=self.owners.gather(1, order))


def channel_extremes(tensor: torch.Tensor, batch: Batch, axis: int) -> torch.Tensor:
    """Return 2 x samples x channels: the maxima, and the negated minima."""
    samples = by_sample(tensor, batch, axis)
    return torch.stack([samples.amax(1), -samples.amin(1)]).float().cpu()


def by_sample(tensor: torch.Tensor, batch: Batch, axis: int) -> torch.Tensor:
    """Return samples x positions x channels, with zeros at masked positions."""
    tensor = torch.atleast_2d(tensor.detach())
    if axis != 1 and (visible := batch.visible_in(tensor)) is not None:
        tensor = tensor.masked_fill(torch.from_numpy(~visible).to(tensor.device)[..., None], 0)
    tensor = tensor.movedim(axis, -1)
    count = batch.count + batch.padding
    return tensor.reshape(count if len(tensor) == count else 1, -1, tensor.shape[-1])[: batch.count]
