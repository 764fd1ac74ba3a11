"""MLflow: runs, the spool for when it is down, and the model registry."""
