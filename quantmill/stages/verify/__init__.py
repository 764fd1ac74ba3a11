"""Verification: every metric comes from the exported file, run in a real runtime."""

from quantmill.stages.verify.accuracy import verify
from quantmill.stages.verify.branches import uncalibrated_branches, unverified_branches
from quantmill.stages.verify.latency import measure_latency
from quantmill.stages.verify.size import measure_size

__all__ = ["measure_latency", "measure_size", "uncalibrated_branches", "unverified_branches", "verify"]
