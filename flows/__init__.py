"""The Prefect flows and the command line."""

import quantmill.tasks  # noqa: F401 (switches telemetry off before Prefect is imported)
