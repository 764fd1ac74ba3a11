"""Graph passes, which simplify a graph without changing its results."""
