"""The stages: each is a function from one snapshot to the next."""
