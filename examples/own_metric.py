"""Two metrics for a classifier: eval.score=own_metric.top2, or eval__score=top2."""

import numpy as np
from sklearn.metrics import f1_score


def top2(outputs, labels):
    """A function gives a value for each sample of a batch, and the score is their mean."""
    (logits,) = outputs.values()
    return 100 * (np.argsort(-logits)[:, :2] == labels[:, None]).any(axis=1)


class MacroF1:
    """A class suits a score that is no mean over the samples."""

    def __init__(self):
        self.predictions, self.labels = [], []

    def update(self, outputs, labels):
        (logits,) = outputs.values()
        self.predictions += logits.argmax(axis=1).tolist()
        self.labels += labels.tolist()

    def result(self):
        return 100 * f1_score(self.labels, self.predictions, average="macro")
