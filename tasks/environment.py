"""Where state is kept, and the variables that must be set before Prefect and MLflow are imported."""

import os
from pathlib import Path

from quantmill.errors import InputError

EMBEDDED = "QUANTMILL_EMBEDDED_PREFECT"  # Set for the command and the processes of its trials.
DEFAULT_PORT = 5000  # Of `quantmill ui`.
PREFECT_QUIET = {
    "DO_NOT_TRACK": "true",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
}
_QUIET = {
    **PREFECT_QUIET,
    "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL",  # Its log still reaches the Prefect server.
    # For a flow that is called with no server. The default of 20 s is about what a first start takes.
    "PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS": "180",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "1",
    "MLFLOW_CONFIGURE_LOGGING": "false",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "3",  # The default waits four minutes for a server that is not there.
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def quiet_dependencies() -> None:
    """Switch off telemetry and chatter, except where the user has set the variable."""
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)


def home() -> Path:
    """Return the folder of the stage store, the MLflow store and Prefect's home, creating it if need be."""
    import tempfile  # This module is imported before the command handles Ctrl-C, so it must load at once.

    import platformdirs

    given = os.environ.get("QUANTMILL_HOME")
    folder = Path(given).expanduser().absolute() if given else platformdirs.user_data_path("quantmill", appauthor=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(
            f"quantmill keeps its state in {folder}, and cannot write there ({error.strerror}). "
            "Set QUANTMILL_HOME to a folder that you can write to."
        ) from error
    return folder
