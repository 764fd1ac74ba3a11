"""Compares two models' predictions of the next token. Only sums are kept, never the logits."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

_ROWS_AT_ONCE = 64


@dataclass
class Divergence:
    tokens: int = 0
    labelled: int = 0  # The tokens that another follows.
    _kl: float = 0.0
    _same: int = 0
    _float_loss: float = 0.0
    _loss: float = 0.0

    def add(self, exact: Tensor, actual: Tensor, following: Tensor | None = None) -> None:
        """The logits are tokens x vocabulary. `following` holds the true next tokens, and may lack the last."""
        for start in range(0, len(exact), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            ideal, given = exact[rows].log_softmax(-1), actual[rows].log_softmax(-1)
            shares = ideal.exp()
            self._kl += float(torch.where(shares > 0, shares * (ideal - given), 0).sum())
            self._same += int((ideal.argmax(-1) == given.argmax(-1)).sum())
            self.tokens += len(ideal)
            if following is not None:
                labels = following[rows, None]
                self._float_loss -= float(ideal.gather(1, labels).sum())
                self._loss -= float(given.gather(1, labels).sum())
                self.labelled += len(labels)

    @property
    def kl(self) -> float:
        """The mean over tokens, in nats."""
        return self._kl / self.tokens

    @property
    def same_top_token(self) -> float:
        return 100 * self._same / self.tokens

    @property
    def perplexities(self) -> tuple[float, float]:
        """The float model's, and the other's."""
        return math.exp(min(self._float_loss / self.labelled, 700)), math.exp(min(self._loss / self.labelled, 700))
