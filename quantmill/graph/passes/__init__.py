"""Rewrites that clean a graph and leave its results as they were."""
