"""Perplexity of a model that predicts the next token."""

from collections.abc import Mapping

import numpy as np

from quantmill.data.input_shapes import is_float
from quantmill.data.samples import Batch, Samples
from quantmill.data.source import IGNORED_TOKEN
from quantmill.data.token_roles import rank, token_logits, token_roles
from quantmill.errors import InputError
from quantmill.graph.interface import Interface
from quantmill.metrics.scorer import USUAL_CAUSE, NotApplicable, Scorer
from quantmill.settings.data import METRICS

_MAX_LOSS = 80.0  # Keeps the perplexity of a broken model finite, so that it can be stored.
_NON_FINITE_LOSS = 1e30  # Finite, so that a sample which the bootstrap does not draw counts for nothing.
_POSITIONS_AT_ONCE = 64
_TEXTS_PROBED = 16


@METRICS.register("perplexity", auto=3)
class Perplexity(Scorer):
    name = "perplexity"
    higher_is_better = False

    def __init__(self, output: str, tokens: str, mask: str | None) -> None:
        self._output, self._tokens, self._mask = output, tokens, mask
        self._losses: list[float] = []  # Summed over each sample's tokens.
        self._counts: list[int] = []
        self._vocabulary = 0

    @classmethod
    def create(cls, samples: Samples, interface: Interface, strict: bool) -> Scorer:
        roles = token_roles(interface)
        if "ids" not in roles or not len(samples):
            raise NotApplicable("the model takes no tokens")
        tokens = [
            samples.source.read(int(index)).inputs[roles["ids"].name] for index in samples.indices[:_TEXTS_PROBED]
        ]
        spec = token_logits(interface, max(int(row.max(initial=0)) for row in tokens) + 1)
        if strict:
            spec = spec or next(
                (spec for spec in interface.outputs if is_float(spec) and rank(spec) in (3, None)), None
            )
        # Segment numbers mark an encoder, which sees the token that it is strict to predict.
        elif not (samples.source.next_token or (samples.source.raw_values and "types" not in roles)):
            spec = None
        if spec is None or rank(roles["ids"]) not in (2, None):
            raise NotApplicable("no output has a logit for each token of the vocabulary")
        return cls(spec.name, roles["ids"].name, roles["mask"].name if "mask" in roles else None)

    def update(self, outputs: Mapping[str, np.ndarray], batch: Batch) -> None:
        logits, tokens = batch.trim(outputs[self._output]), batch.trim(batch.inputs[self._tokens])
        if logits.shape[:-1] != tokens.shape or tokens.ndim != 2 or tokens.max() >= logits.shape[-1]:
            raise InputError(
                f"Perplexity needs a logit for each token of the vocabulary at each position, and '{self._output}' "
                f"has shape {list(logits.shape)}. Set eval.output, or eval.score=none."
            )
        real = np.ones(tokens.shape, bool)
        if self._mask is not None:
            real = batch.trim(batch.inputs[self._mask])[:, -tokens.shape[1] :] != 0
        counted = real[:, 1:] & real[:, :-1]
        if batch.labels is not None and batch.labels.shape == tokens.shape:
            counted &= batch.labels[:, 1:] != IGNORED_TOKEN
        rows, places = np.nonzero(counted)
        losses = np.zeros(len(tokens))
        for start in range(0, len(rows), _POSITIONS_AT_ONCE):
            row, place = rows[start : start + _POSITIONS_AT_ONCE], places[start : start + _POSITIONS_AT_ONCE]
            np.add.at(losses, row, _cross_entropy(logits[row, place], tokens[row, place + 1]))
        self._losses += np.nan_to_num(losses, nan=_NON_FINITE_LOSS, posinf=_NON_FINITE_LOSS).tolist()
        self._counts += counted.sum(axis=1).tolist()
        self._vocabulary = logits.shape[-1]

    def result(self) -> dict[str, float]:
        return {"score": float(self.resampled(np.ones(self.units)))}

    @property
    def units(self) -> int:
        return len(self._losses)

    def resampled(self, times: np.ndarray) -> np.ndarray:
        return np.asarray(np.exp(np.minimum(times @ self._losses / np.maximum(times @ self._counts, 1), _MAX_LOSS)))

    def chance_warning(self) -> str | None:
        score = self.result()["score"]
        if not any(self._counts):
            return "No sample has two tokens, so the perplexity means nothing. Give longer texts."
        if score < self._vocabulary / 2:
            return None
        return (
            f"The float model's perplexity is {score:,.0f}, near chance ({self._vocabulary:,}) or worse. "
            f"{USUAL_CAUSE}: check that the tokenizer is the model's own."
        )


def _cross_entropy(logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        shifted = logits.astype(np.float32) - logits.max(axis=1, keepdims=True)
        losses = np.log(np.exp(shifted).sum(axis=1, dtype=np.float64)) - shifted[np.arange(len(targets)), targets]
    return np.asarray(losses)
