"""Benchmarks of quantmill, alone and beside its peers. See docs/benchmarks.md."""
