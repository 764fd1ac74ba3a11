"""Choosing a precision for each layer of a refined model."""

from quantmill.stages.search.stage import frozen, has_work, may_fall_back, search

__all__ = ["frozen", "has_work", "may_fall_back", "search"]
