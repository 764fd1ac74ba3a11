"""Mixed precision: a bit width for each layer of a refined model."""

from quantmill.stages.search.stage import needs_replanning, replan, search, with_found_overrides

__all__ = ["needs_replanning", "replan", "search", "with_found_overrides"]
