"""Hydra sweeps: their trials, and the ranking."""
