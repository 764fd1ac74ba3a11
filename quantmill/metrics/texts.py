"""Scores of written answers: the word error rate (WER) of transcripts, and chrF for translations and summaries."""

import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from quantmill.data.readers.audio import AudioSource
from quantmill.data.samples import Batch, Samples
from quantmill.graph.interface import Interface
from quantmill.metrics.scorer import USUAL_CAUSE, NotApplicable
from quantmill.metrics.task import NO_ANSWER, Tally, TaskScorer, require_package
from quantmill.settings.data import METRICS, EvalSettings
from quantmill.usage.generation import TEXT_OUTPUT

_ADDED_TOKENS = 8  # A model may have a few more outputs than vocab.json has symbols.
_CHANCE_WER, _CHANCE_CHRF, _MIN_WORDS = 90.0, 15.0, 20


class _TextScorer(TaskScorer):
    kind = "text"
    package: str

    def __init__(self, samples: Samples, logits: str | None) -> None:
        super().__init__(samples)
        self._logits = logits

    @classmethod
    def for_task(cls, samples: Samples, interface: Interface, evaluation: EvalSettings) -> Self:
        source, logits = samples.source, None
        if "generates" not in source.config:
            logits = _ctc_output(samples, interface)
        elif evaluation.score == "auto" and isinstance(source, AudioSource) != (cls is WordErrorRate):
            raise NotApplicable("the word error rate is for speech, and chrF for other text")
        require_package(cls.package)
        return cls(samples, logits)

    def answer(self, outputs: Mapping[str, np.ndarray], batch: Batch) -> Iterator[str]:
        if self._logits is None:
            yield from map(str, outputs[TEXT_OUTPUT])
            return
        symbols = self.source.config["alphabet"]
        for best in batch.trim(outputs[self._logits]).argmax(-1):
            unrepeated = best[np.diff(best, prepend=-1) != 0]
            yield " ".join("".join(symbols[number] for number in unrepeated if number < len(symbols)).split())

    def changes(self, reference: Self) -> Iterator[dict[str, Any]]:
        for index, after in self.answers.items():
            if after != (before := reference.answers[index]):
                change = 100 - self._likeness([after], [before]).value
                yield {"index": index, "change": change, "before": before, "after": after, "label": self.truth(index)}

    def agreement(self, reference: Self) -> Tally:
        return self._likeness([self.answers[index] for index in reference.answers], list(reference.answers.values()))

    def against_labels(self, pairs: Mapping[int, tuple[str, str]]) -> Tally:
        return self._figure(*zip(*pairs.values(), strict=True))

    def _figure(self, answers: Sequence[str], truths: Sequence[str]) -> Tally:
        raise NotImplementedError

    def _likeness(self, answers: Sequence[str], truths: Sequence[str]) -> Tally:
        return self._figure(answers, truths)

    def _has_enough_words(self) -> bool:
        return sum(len((self.truth(index) or "").split()) for index in self.answers) >= _MIN_WORDS

    def chance_warning(self) -> str | None:
        if len(self.answers) > 4 and not any(self.answers.values()):
            return f"{NO_ANSWER}: every text is empty. {USUAL_CAUSE}."
        return None


@METRICS.register("wer", auto=-3)
class WordErrorRate(_TextScorer):
    name, higher_is_better, package, tolerance = "WER", False, "jiwer", 5.0

    def _figure(self, answers: Sequence[str], truths: Sequence[str]) -> Tally:
        import jiwer

        counts = [
            jiwer.process_words(_normalized(truth), _normalized(text))
            for text, truth in zip(answers, truths, strict=True)
        ]
        errors = np.array([item.substitutions + item.deletions + item.insertions for item in counts])
        words = np.array([item.hits + item.substitutions + item.deletions for item in counts])
        return Tally(len(counts), lambda times: 100 * (times @ errors) / np.maximum(times @ words, 1))

    def _likeness(self, answers: Sequence[str], truths: Sequence[str]) -> Tally:
        units, rate = self._figure(answers, truths)
        return Tally(units, lambda times: (100 - rate(times)).clip(0))

    def chance_warning(self) -> str | None:
        if self._has_enough_words() and (score := self.tally.value) > _CHANCE_WER:
            return (
                f"The float model's WER is {score:.1f}, near chance. {USUAL_CAUSE} (data.sample_rate, "
                "data.standardize); transcripts of other recordings, or in another language, are the next."
            )
        return super().chance_warning()


@METRICS.register("chrf", auto=-2)
class CharacterFScore(_TextScorer):
    name, package, tolerance = "chrF", "sacrebleu", 10.0

    def _figure(self, answers: Sequence[str], truths: Sequence[str]) -> Tally:
        from sacrebleu.metrics import CHRF

        # The two steps of corpus_score, apart as in sacrebleu's own bootstrap.
        metric = CHRF()
        counts = np.array(metric._extract_corpus_statistics(answers, [truths]), np.float64)
        return Tally(
            len(counts), lambda times: np.array([metric._compute_score_from_stats(row).score for row in times @ counts])
        )

    def chance_warning(self) -> str | None:
        if self._has_enough_words() and (score := self.tally.value) < _CHANCE_CHRF:
            return f"The float model's chrF is {score:.1f}, near chance. Check data.prefix, and the references' order."
        return super().chance_warning()


def _ctc_output(samples: Samples, interface: Interface) -> str:
    if not isinstance(samples.source, AudioSource) or samples.probe is None:
        raise NotApplicable("it needs recordings, or a model that writes text")
    if (symbols := samples.source.config.get("alphabet")) is None:
        raise NotApplicable("the model's alphabet is unknown (name the folder with its vocab.json in data.tokenizer)")
    for spec in interface.outputs:
        shape = np.shape(samples.probe[spec.name])
        if len(shape) == 3 and 0 <= shape[2] - len(symbols) <= _ADDED_TOKENS:
            return spec.name
    raise NotApplicable(f"no output has a logit for each of the alphabet's {len(symbols)} symbols at each frame")


def _normalized(text: str) -> str:
    """Letter case and punctuation are no errors. An apostrophe joins, and other marks divide."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("'", "").replace("\u2019", "")
    return " ".join("".join(" " if unicodedata.category(char)[0] in "PS" else char for char in text).split())
