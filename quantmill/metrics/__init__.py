"""Task scores, such as accuracy and perplexity."""

from quantmill.metrics.bootstrap import score_changes
from quantmill.metrics.registry import make_scorer
from quantmill.metrics.scorer import Scorer

__all__ = ["Scorer", "make_scorer", "score_changes"]
