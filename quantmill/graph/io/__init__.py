"""Finding, checking, reading and writing model files."""
