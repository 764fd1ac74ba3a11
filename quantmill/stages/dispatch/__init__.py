"""Dispatch: a platform for every operation, and configs for the quantized ones."""

from quantmill.stages.dispatch.stage import dispatch

__all__ = ["dispatch"]
