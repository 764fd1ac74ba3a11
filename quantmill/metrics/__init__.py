"""Task scores, such as accuracy, perplexity, mAP and the word error rate."""

from quantmill.metrics.bootstrap import score_changes
from quantmill.metrics.scorer import NotApplicable, Scorer
from quantmill.metrics.selection import make_scorer

__all__ = ["NotApplicable", "Scorer", "make_scorer", "score_changes"]
