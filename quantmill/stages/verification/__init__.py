"""Verification: every figure comes from the exported file, run in a real runtime."""

from quantmill.findings import Findings, VerificationError
from quantmill.stages.verification.accuracy import verify
from quantmill.stages.verification.branches import uncalibrated_branches, unverified_branches
from quantmill.stages.verification.latency import measure_latency
from quantmill.stages.verification.runtimes import runtime_version
from quantmill.stages.verification.size import measure_size

__all__ = [
    "Findings",
    "VerificationError",
    "measure_latency",
    "measure_size",
    "runtime_version",
    "uncalibrated_branches",
    "unverified_branches",
    "verify",
]
