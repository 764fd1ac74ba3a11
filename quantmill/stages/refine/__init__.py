"""Refinement: PTQ methods that lower the error of a calibrated model. Each is a file that registers itself."""

from quantmill.stages.refine.stage import RefinedSqnr, refine

__all__ = ["RefinedSqnr", "refine"]
