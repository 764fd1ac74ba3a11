"""The Prefect API of a command, and the embedded server behind it."""
