"""One thin Prefect task a stage, the stage store and MLflow tracking."""
