"""What the tasks of one run share."""

import dataclasses
import functools
import gc
import logging
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import torch

from quantmill.input_files import stamp_inputs
from quantmill.inputs import Inputs, open_inputs
from quantmill.memory import watching_memory, with_batch_size, with_half_the_batch
from quantmill.settings import Settings
from quantmill.stages.verification import runtime_version
from quantmill.storage import requiring_unchanged
from quantmill.tasks import devices, pools
from quantmill.tasks.carrying import send_inputs
from quantmill.tasks.collector import exempt_imports
from quantmill.tasks.environment import home
from quantmill.tasks.faults import TransientError
from quantmill.tasks.fingerprint import engine_digest, processor
from quantmill.tasks.record import Record
from quantmill.tasks.shared_store import SharedStore, shared_url
from quantmill.tasks.sources import named_as, with_local_paths
from quantmill.tasks.store import Builder, Entry, Store

_ON_DEVICE = ("observe", "calibrate", "refine", "search", "replan", "budget", "train", "verify")
_TIMED = ("search", "latency")

logger = logging.getLogger("quantmill")


class Job:
    """Not a dataclass, because Prefect would walk through a dataclass's fields on every call of a task."""

    is_for_another = False  # Whether it only computes stages that another run has placed on a pool.

    def __init__(self, settings: Settings, workspace: Path, record: Record, by: str, sweep: str | None = None) -> None:
        exempt_imports()  # On a worker it is Prefect that has done the importing.
        self.settings, self.workspace, self.record, self.sweep = settings, workspace, record, sweep
        self.store = Store(home() / "store", SharedStore(url) if (url := shared_url()) else None, workspace, by)
        self.pool: str | None = None  # The pool that this process works for. Stages placed on it run here.
        self.submitted: str | None = None  # A flow run that a sweep has already started on this job's stages.
        self.device = torch.device("cpu")  # Of the stage that is being built.
        self.stamps: dict[Path, tuple[int, ...]] = {}  # Of the input files, from before they were hashed.

    @functools.cached_property
    def local(self) -> Settings:
        """The settings, with paths on this host."""
        return with_local_paths(self.settings, self.workspace, lambda: self.fetch("example", {}, _example).folder)

    @functools.cached_property
    def inputs(self) -> Inputs:
        """The checked model and data. Samples stay on disk until a stage reads them."""
        local = dataclasses.replace(self.local, device="cpu")
        with devices.computing(self.sweep), named_as(self.settings.model.path, local.model.path):
            self.stamps = dict(stamp_inputs(local, [home()]))
            with requiring_unchanged(self.stamps):
                inputs = open_inputs(local, self.workspace)
                self.stamps |= inputs.source.stamps
        return inputs

    @functools.cached_property
    def flow_device(self) -> str:
        """The name of the device in the flow's own process."""
        return devices.device_name(self._device_setting(None))

    def where(self, stage: str) -> list[str]:
        """What a stage's key says of the hardware. A pool goes by its name, so that it need not be asked."""
        if pool := self.settings.placement.pool_of(stage):
            return ["pool", pool, self.settings.device]
        if stage in ("verify", *_TIMED):
            return [self.flow_device, processor(), str(runtime_version(self.settings.target))]
        return [self.flow_device]

    def fetch(self, stage: str, depends_on: Mapping[str, Any], build: Builder) -> Entry:
        """Return the stage's result from the store, and say in a line whether it had to be computed."""
        began, pool = time.monotonic(), self.settings.placement.pool_of(stage)
        plain = {name: _plain(value) for name, value in depends_on.items()}
        if self.runs_here(pool):
            entry = self.store.fetch(stage, plain, functools.partial(self._build_from_hashed_files, stage, build))
            how = "reused" if entry.reused else f"computed in {time.monotonic() - began:.1f} s"
        else:
            entry = self.from_elsewhere(self.store.name(stage, plain), pool)
            how = f"computed on {pool}" if pool and entry.by == self.store.by else "reused"
        if not entry.reused:
            gc.collect()  # Graphs are cyclic, so the stage's weights would otherwise stay in memory through the next.
        logger.info("%-10s %-20s %s", stage, how, entry.summary)
        self.record.tag({f"stage.{stage}": how.split()[0]})
        return entry

    def runs_here(self, pool: str | None) -> bool:
        return pool in (None, self.pool)

    def from_elsewhere(self, name: str, pool: str | None) -> Entry:
        assert pool is not None and self.store.shared is not None
        while (entry := self.store.find(name)) is None:
            earlier, self.submitted = self.submitted, None
            pools.wait_for(earlier or self.submit(pool), self.store.shared, self.settings.placement.wait_seconds)
            if not earlier and self.store.find(name) is None:
                raise TransientError(
                    f"The pool '{pool}' did not leave {Path(name).parent} in the store. Give every host the same "
                    "QUANTMILL_STORE and the same code of your own, and leave the inputs unchanged during a run."
                )
        return entry

    def submit(self, pool: str) -> str:
        assert self.store.shared is not None
        self.store.share_again()
        request = {
            "config": dataclasses.asdict(self.settings),
            "inputs": send_inputs(self.local, self.store.shared, self.workspace),
            "engine": engine_digest(),
            "flow_device": self.flow_device,
            "by": self.store.by,
            "sweep": self.sweep,
        }
        return pools.submit(pool, request)

    def halve_batch(self, stage: str) -> None:
        self.settings = with_half_the_batch(self.settings, stage)
        self.inputs = with_batch_size(self.inputs, self.settings.data.batch_size)

    def _build_from_hashed_files(self, stage: str, build: Builder, folder: Path) -> str:
        """The key holds the hashes from the start of the run, and the stage reads the files again."""
        with requiring_unchanged(self.stamps):
            return self._build(stage, build, folder)

    def _build(self, stage: str, build: Builder, folder: Path) -> str:
        sharing_the_host = devices.timing if stage in _TIMED else devices.computing
        if stage not in _ON_DEVICE:
            with sharing_the_host(self.sweep):
                return build(folder)
        setting = self._device_setting(self.settings.placement.pool_of(stage))
        with devices.claimed_device(setting) as self.device, sharing_the_host(self.sweep), watching_memory(stage):
            return build(folder)

    def _device_setting(self, pool: str | None) -> str:
        """Once a stage that could use a GPU is placed on a pool, `device` is for the pools."""
        placed = any(self.settings.placement.pool_of(stage) for stage in _ON_DEVICE)
        return "cpu" if placed and pool is None else self.settings.device


def _example(folder: Path) -> str:
    from quantmill.example import write_example

    write_example(folder)
    return "a small CNN, trained on scikit-learn's digits"


def _plain(value: Any) -> Any:
    if isinstance(value, Entry):
        return value.key
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return dataclasses.asdict(cast(Any, value)) if dataclasses.is_dataclass(value) else value
