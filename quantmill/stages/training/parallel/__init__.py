"""Data-parallel training. Rank 0 runs the pipeline and holds all state; the other ranks only compute gradients."""
