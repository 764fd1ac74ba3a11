"""Quantize ONNX models, and prove the result in the runtime that will serve it."""
