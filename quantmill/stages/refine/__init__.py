"""Refinement: changes to a calibrated model that lower its error, without training."""

from quantmill.stages.refine.stage import RefinedSqnr, refine

__all__ = ["RefinedSqnr", "refine"]
