"""Where the other ranks come from: processes that rank 0 starts on its own host, or those of torchrun."""

import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from quantmill.errors import InputError, LostRankError
from quantmill.plugins import require_importable
from quantmill.settings import TrainSettings
from quantmill.stages.training.parallel import torchrun
from quantmill.stages.training.parallel.group import Group

_FOLLOWER = f"from {__package__}.follower import main; main()"  # -m would warn, as its package imports it.


def require_launchable(settings: TrainSettings) -> None:
    torchrun.require_size(settings.processes)
    for name in ("weights", "activations", "loss") if settings.processes > 1 else ():
        if isinstance(choice := getattr(settings, name), dict):
            require_importable(f"train.{name}", choice["_target_"])


@contextmanager
def launched(size: int, device: torch.device) -> Iterator[tuple[Group, dist.Store]]:
    with ExitStack() as stack:
        if store := torchrun.next_training(device):
            group = Group(store, 0, size, device)
        else:
            group, store = _start_locally(stack, size, device)
        stack.callback(group.close)
        yield group, store


def _start_locally(stack: ExitStack, size: int, device: torch.device) -> tuple[Group, dist.Store]:
    devices, threads = _devices(size, device), torch.get_num_threads()
    file = str(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="quantmill-")), "rendezvous"))
    store, loopback = dist.FileStore(file, -1), {"GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1]}
    stack.callback(torch.set_num_threads, threads)
    torch.set_num_threads(max(1, threads // size))
    shared = {"OMP_NUM_THREADS": str(torch.get_num_threads()), "PYTHONPATH": os.pathsep.join(sys.path)}
    processes = []
    for rank in range(1, size):
        command = [sys.executable, "-c", _FOLLOWER, file, str(rank), str(size), str(devices[rank])]
        # In a session of its own, so that Ctrl-C is rank 0's to report.
        process = subprocess.Popen(command, env=os.environ | loopback | shared, start_new_session=True)
        stack.callback(_end, process)
        processes.append(process)
    while store.add("ready", 0) < len(processes):
        if any(process.poll() is not None for process in processes):
            raise LostRankError("A training process ended as it started. Check the host's free memory.")
        time.sleep(0.05)
    with mock.patch.dict(os.environ, loopback):
        group = Group(store, 0, size, device)
    for process in processes if device.type == "cuda" else ():
        threading.Thread(target=_abort_if_lost, args=(process, group), daemon=True).start()
    return group, store


def _devices(size: int, first: torch.device) -> list[torch.device]:
    if first.type != "cuda":
        return [first] * size
    if size > (count := torch.cuda.device_count()):
        raise InputError(f"train.processes={size} needs a GPU for each, and torch finds {count}. Give fewer.")
    return [torch.device("cuda", ((first.index or 0) + rank) % count) for rank in range(size)]


def _abort_if_lost(process: subprocess.Popen[bytes], group: Group) -> None:
    if process.wait():
        group.abort()


def _end(process: subprocess.Popen[bytes]) -> None:
    try:
        process.wait(5)  # Its connection is closed by now, so it ends by itself, and removes its files.
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
