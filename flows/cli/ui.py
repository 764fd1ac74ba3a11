"""`quantmill ui`: MLflow's own pages on the local store."""

import http.client
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing, suppress

from quantmill.errors import InputError
from quantmill.flows.cli.interrupts import raising_on_interrupt
from quantmill.tasks.environment import home

_HOST = "127.0.0.1"


def serve_ui(port: int) -> int:
    """Serve until interrupted."""
    if os.environ.get("MLFLOW_TRACKING_URI", "").startswith(("http:", "https:", "databricks")):
        raise InputError(
            "Runs go to the server at MLFLOW_TRACKING_URI, so open that address in a browser. "
            "Unset the variable to browse the local store."
        )
    _require_free(port)
    from quantmill.tasks.tracking.mlflow_store import open_experiment

    _, experiment = open_experiment()
    with raising_on_interrupt():
        return _serve(port, experiment)


def _serve(port: int, experiment: str) -> int:
    from quantmill.tasks.tracking.mlflow_store import TRAINING_PAGES, tracking_uri

    log = home() / "mlflow-ui.log"
    with log.open("wb") as output:
        server = subprocess.Popen(
            [sys.executable, "-m", "mlflow", "server", "--host", _HOST, "--port", str(port), "--workers", "1"],
            cwd=home(),
            env={
                **os.environ,
                "MLFLOW_BACKEND_STORE_URI": tracking_uri(),
                "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
            },
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    if hasattr(signal, "SIGHUP"):  # In its own session, the server would outlive a closed terminal.
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    try:
        while server.poll() is None and not _answers(port):
            time.sleep(0.2)
        if server.poll() is None:
            address = f"http://{_HOST}:{port}/#/experiments/{experiment}/runs?{TRAINING_PAGES}"
            print(f"MLflow is at {address} (Ctrl-C stops it)", flush=True)
        server.wait()
        print(f"error: MLflow's server stopped; {log} says why.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 0
    finally:
        _stop(server)


def _require_free(port: int) -> None:
    if not 0 < port < 2**16:
        raise InputError(f"--port is {port}. Give a number from 1 to 65535.")
    try:
        socket.create_server((_HOST, port)).close()
    except OSError as error:
        raise InputError(f"Port {port} is taken or not allowed. Choose another with --port PORT.") from error


def _answers(port: int) -> bool:
    with (
        suppress(OSError, http.client.HTTPException),
        closing(http.client.HTTPConnection(_HOST, port, 5)) as connection,
    ):
        connection.request("GET", "/health")
        return connection.getresponse().status == http.HTTPStatus.OK
    return False


def _stop(server: subprocess.Popen[bytes]) -> None:
    """MLflow serves from a process of its own making, so the whole group is stopped."""
    with suppress(ProcessLookupError):
        if hasattr(os, "killpg"):
            os.killpg(server.pid, signal.SIGTERM)
        else:
            server.terminate()
    server.wait()
