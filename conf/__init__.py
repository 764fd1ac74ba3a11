"""Hydra groups: one folder a choice. The Python API reads the same files."""
