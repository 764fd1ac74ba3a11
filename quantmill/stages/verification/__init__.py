"""Verification: every figure comes from the exported file, run in ONNX Runtime."""

from quantmill.stages.findings import Findings
from quantmill.stages.verification.accuracy import verify
from quantmill.stages.verification.latency import measure_latency
from quantmill.stages.verification.size import measure_size

__all__ = ["Findings", "measure_latency", "measure_size", "verify"]
