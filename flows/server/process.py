"""The process of the embedded Prefect server: `python -m quantmill.flows.server.process`, run in Prefect's home.

It prints its port and, once it serves, `ready`. It stops when its standard input closes, which the system sees to
however the parent ends; Prefect's own temporary server outlives a parent that is killed.
"""

import asyncio
import os
import socket
import sys
import threading
from typing import Any, TextIO

from filelock import FileLock

from quantmill.tasks.gc_freeze import importing

READY = "ready"


def serve() -> None:
    parent, sys.stdout = sys.stdout, sys.stderr
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], file=parent, flush=True)
    servers: list[Any] = []
    threading.Thread(target=_stop_with_parent, args=(servers,), daemon=True).start()

    with importing():
        import uvicorn
        from prefect.server.api.server import create_app

        app = create_app(ephemeral=True)
    # Connections stay open for the length of a run, so that the client never writes to one as it is being closed.
    config = uvicorn.Config(app, log_level="error", lifespan="on", timeout_keep_alive=3600, timeout_graceful_shutdown=2)
    # Servers that start together would otherwise each create the database.
    with FileLock("start.lock") as lock:
        servers.append(uvicorn.Server(config))
        asyncio.run(_run(servers[0], listener, lock, parent))


async def _run(server: Any, listener: socket.socket, lock: Any, parent: TextIO) -> None:
    serving = asyncio.create_task(server.serve([listener]))
    while not (server.started or serving.done()):
        await asyncio.sleep(0.02)
    lock.release()
    if server.started and not server.should_exit:
        print(READY, file=parent, flush=True)
    await serving


def _stop_with_parent(servers: list[Any]) -> None:
    os.read(sys.stdin.fileno(), 1)
    if not servers:
        os._exit(0)  # The database is untouched so far.
    servers[0].should_exit = True


if __name__ == "__main__":
    serve()
    sys.stderr.flush()
    os._exit(0)  # All is committed, and the parent waits: unloading Prefect would take a further second.
