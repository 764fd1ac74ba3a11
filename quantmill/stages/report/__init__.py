"""report.html: one page that needs no network, made from a run's findings and never from a model."""

from quantmill.stages.report.curves import TrainingCurves
from quantmill.stages.report.page import render
from quantmill.stages.report.run import Run

__all__ = ["Run", "TrainingCurves", "render"]
