"""The normalized discounted cumulative gain (nDCG) of each query's ten best candidates."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from quantmill.data.input_shapes import is_float
from quantmill.data.readers.text import TextSource
from quantmill.data.samples import Batch, Samples
from quantmill.data.token_roles import embedding, token_roles
from quantmill.graph.interface import Interface
from quantmill.metrics.scorer import NotApplicable, values_per_sample
from quantmill.metrics.spearman import directions
from quantmill.metrics.task import Tally, TaskScorer
from quantmill.settings.data import METRICS, EvalSettings

_TOP = 10


@METRICS.register("ndcg", auto=-1)
class NormalizedDcg(TaskScorer):
    """A reranker scores a query with a candidate. For an embedding model, that score is their cosine."""

    name, kind, tolerance, samples_to_judge = "nDCG@10", "rankings", 10.0, 256
    agreement_by = "the top results"

    def __init__(self, samples: Samples, texts: TextSource, output: str, mask: str | None) -> None:
        super().__init__(samples)
        self._texts, self._output, self._mask = texts, output, mask

    @classmethod
    def for_task(cls, samples: Samples, interface: Interface, evaluation: EvalSettings) -> Self:
        if not isinstance(texts := samples.source, TextSource) or texts.queries is None:
            raise NotApplicable("it needs a table with a query and a candidate in each row, and three or more a query")
        widths = (1, 0) if evaluation.score == "auto" else (1, 0, 2)  # Two outputs are more often a classifier's.
        scores = (spec for spec in interface.outputs if is_float(spec) and values_per_sample(spec) in widths)
        if (spec := embedding(interface) if texts.paired else next(scores, None)) is None:
            raise NotApplicable("no output has one score for each pair")
        if evaluation.score == "auto" and samples.probe and not texts.paired and samples.probe[spec.name][0].size > 1:
            raise NotApplicable("no output has one score for each pair")
        mask = token_roles(interface).get("mask")
        return cls(samples, texts, spec.name, mask.name if mask else None)

    def truth(self, index: int) -> float | None:
        label = None if self.source.classes else self.source.label(index)  # Names have no order.
        return None if label is None else max(float(label.flat[0]), 0)

    def answer(self, outputs: Mapping[str, np.ndarray], batch: Batch) -> Iterator[Any]:
        output = np.nan_to_num(batch.trim(outputs[self._output]).astype(np.float64))
        if self.source.paired:
            yield from directions(output, batch, self._mask)
        else:
            rows = output.reshape(batch.count, -1)
            yield from rows[:, -1] - (rows[:, 0] if rows.shape[1] > 1 else 0)

    def against_labels(self, pairs: Mapping[int, Any]) -> Tally:
        from sklearn.metrics import ndcg_score

        labelled = [([self.truth(index) for index in scores], list(scores.values())) for scores in self._by_query()]
        return _mean(ndcg_score([gains], [scores], k=_TOP) for gains, scores in labelled if any(gains))

    def agreement(self, reference: Self) -> Tally:
        return _mean(_shared_top(*orders) for orders in zip(reference._rankings(), self._rankings(), strict=True))

    def changes(self, reference: Self) -> Iterator[dict[str, Any]]:
        for before, after in zip(reference._rankings(), self._rankings(), strict=True):
            if places := [at for at in range(min(len(before), _TOP)) if before[at] != after[at]]:
                sides = {"before": self._pair(before[places[0]])[1], "after": self._pair(after[places[0]])[1]}
                change = 100 * (1 - _shared_top(before, after)) + 100 * (places[0] == 0)
                yield {
                    "index": before[0],
                    "change": change,
                    "query": self._pair(before[0])[0],
                    "place": places[0] + 1,
                    **sides,
                }

    def _pair(self, index: int) -> list[str]:
        return [*self._texts.texts(index), *(self._texts.texts(index + 1) if self.source.paired else ())]

    def _by_query(self) -> list[dict[int, float]]:
        assert self.source.queries is not None
        queries = defaultdict[int, dict[int, float]](dict)
        for index, answer in self.answers.items():
            if not self.source.paired:
                queries[self.source.queries[index]][index] = answer
            elif index % 2 == 0 and index + 1 in self.answers:
                queries[self.source.queries[index]][index] = answer @ self.answers[index + 1]
        return [scores for scores in queries.values() if len(scores) > 1]

    def _rankings(self) -> list[list[int]]:
        return [sorted(scores, key=scores.__getitem__, reverse=True) for scores in self._by_query()]


def _shared_top(before: list[int], after: list[int]) -> float:
    """The share of the best k that both hold, averaged over k, so that the top places count most."""
    return float(np.mean([len({*before[:k]} & {*after[:k]}) / k for k in range(1, min(len(before) - 1, _TOP) + 1)]))


def _mean(shares: Iterable[float]) -> Tally:
    values = np.array(list(shares))
    return Tally(len(values), lambda times: 100 * (times @ values) / np.maximum(times.sum(1), 1))
