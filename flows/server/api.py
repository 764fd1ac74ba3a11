"""The Prefect API of a command: the server at PREFECT_API_URL, or else an embedded one that ends with the command."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from quantmill.errors import InputError
from quantmill.tasks.environment import EMBEDDED, PREFECT_QUIET, home

_DRAIN_SECONDS = 20
_STOP_SECONDS = 60
_LONGEST_LOG = 1 << 20
# A run needs no pages, blocks or automations, and each would slow the start.
_LEAN = (
    "PREFECT_UI_ENABLED",
    "PREFECT_SERVER_REGISTER_BLOCKS_ON_START",
    "PREFECT_SERVER_MEMOIZE_BLOCK_AUTO_REGISTRATION",  # It imports every integration, even with nothing to register.
    "PREFECT_SERVER_SERVICES_TRIGGERS_ENABLED",
)


@contextmanager
def prefect_api() -> Iterator[Callable[[], None]]:
    """Point Prefect, which must not be imported yet, at its API. Yield a function that waits until that answers."""
    if os.environ.get("PREFECT_API_URL"):
        yield _require_reachable
        return
    folder = home() / "prefect"
    with server_process(folder) as read_line:
        os.environ.update(PREFECT_HOME=str(folder), PREFECT_API_URL=f"http://127.0.0.1:{read_line()}/api")
        os.environ[EMBEDDED] = "true"
        for name in ("NO_PROXY", "no_proxy"):
            os.environ[name] = ",".join(
                filter(None, [os.environ.get(name, os.environ.get(name.swapcase())), "127.0.0.1"])
            )

        def wait_until_ready() -> None:
            read_line()

        try:
            yield wait_until_ready
        finally:
            drain()


@contextmanager
def server_process(folder: Path) -> Iterator[Callable[[], str]]:
    folder.mkdir(exist_ok=True)
    log = folder / "server.log"
    # The user's Prefect settings are for their own server: its database, say, is not ours to migrate.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
    with log.open("wb" if log.exists() and log.stat().st_size > _LONGEST_LOG else "ab") as errors:
        process = subprocess.Popen(
            [sys.executable, "-m", "quantmill.flows.server.process"],
            cwd=folder,
            env={**inherited, **PREFECT_QUIET, **dict.fromkeys(_LEAN, "false"), "PREFECT_HOME": str(folder)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            start_new_session=True,  # Ctrl-C must not reach it before the interrupted run is recorded.
        )

    def read_line() -> str:
        line = process.stdout.readline().strip() if process.stdout else ""
        if not line:
            raise InputError(
                f"The embedded Prefect server did not start; {log} says why. If its database is damaged, delete "
                f"{folder}, which holds only Prefect's record of past runs."
            )
        return line

    try:
        yield read_line
    finally:
        try:
            process.communicate(timeout=_STOP_SECONDS)  # Closes its standard input, the signal to stop.
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def _require_reachable() -> None:
    from prefect import get_client

    with get_client(sync_client=True) as client:
        try:
            client.hello()  # Unlike the health check, this needs the login.
        except Exception as error:
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status in (401, 403):
                raise InputError(
                    f"The Prefect server at PREFECT_API_URL refuses the login (HTTP {status}). Set "
                    "PREFECT_API_AUTH_STRING to its user:password, or PREFECT_API_KEY for Prefect Cloud."
                ) from None
            raise InputError(
                f"The Prefect server at PREFECT_API_URL does not answer ({type(error).__name__}). Start it, correct "
                "the address (it ends in /api), or unset the variable to use the embedded server."
            ) from None


def drain() -> None:
    """Wait until the server has recorded the last task. Task states travel as events, behind the flow's own."""
    # Looked up and not imported: a run that ends before its first task may not have imported Prefect at all.
    latest = getattr(sys.modules.get("quantmill.tasks.stage_tasks"), "latest_task_run", None)
    if latest is None:
        return
    from prefect import get_client
    from prefect.exceptions import ObjectNotFound

    deadline = time.monotonic() + _DRAIN_SECONDS
    with suppress(AttributeError, ImportError):  # Private API. Without it, the wait below still covers the tasks.
        from prefect.events.worker import EventsWorker
        from prefect.logging.handlers import APILogWorker

        EventsWorker.drain_all(timeout=_DRAIN_SECONDS)
        APILogWorker.drain_all(timeout=_DRAIN_SECONDS)
    if not latest:  # Stopped before its first task, the flow may still have had log lines to send.
        return
    task_run = latest.pop()
    with get_client(sync_client=True) as client:
        while time.monotonic() < deadline and client.api_healthcheck() is None:
            with suppress(ObjectNotFound):
                state = client.read_task_run(task_run).state
                if state is not None and state.is_final():
                    return
            time.sleep(0.05)
