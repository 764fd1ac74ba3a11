"""Dispatch: a platform for every operation, and configs for the quantized ones."""

from quantmill.stages.dispatch.stage import dispatch, float_fallback_of

__all__ = ["dispatch", "float_fallback_of"]
