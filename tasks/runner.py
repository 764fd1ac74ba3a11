"""The runner behind the flows: each stage from the cache, or else computed here or on a work pool."""

import dataclasses
import functools
import logging
import shutil
import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

import torch

from quantmill.backends import backend_of
from quantmill.graph.io.checkpoint import export_checkpoint, exporter_version
from quantmill.graph.io.model_folder import is_chat_model, open_folder
from quantmill.memory import release_memory
from quantmill.pipeline.folder_inputs import require_data
from quantmill.pipeline.inputs import Inputs, open_inputs
from quantmill.pipeline.out_of_memory import watching_memory
from quantmill.pipeline.stage import Context, Decisions, Stage, StageResult
from quantmill.pipeline.state import Output, RunState
from quantmill.quantization import Plan
from quantmill.settings import Settings, changed
from quantmill.settings.model_path import is_model_folder
from quantmill.stages.training.checkpoint import steps_done
from quantmill.storage import file_digest, json_digest, requiring_unchanged, stamps_of
from quantmill.tasks.cache.checkpoints import shared_checkpoints
from quantmill.tasks.cache.fingerprint import engine_digest
from quantmill.tasks.cache.results import cache_key, load_artifact, read_result, save_result
from quantmill.tasks.cache.shared_store import SharedStore, shared_url
from quantmill.tasks.cache.store import Builder, Entry, Store, checkpoints_beside
from quantmill.tasks.environment import home
from quantmill.tasks.faults import TransientError
from quantmill.tasks.gc_freeze import exempt_imports
from quantmill.tasks.sources import named_as, with_local_paths
from quantmill.tasks.tracking.mlflow_spool import Spool
from quantmill.tasks.workers import devices, pools
from quantmill.tasks.workers.curves import CurveReader
from quantmill.tasks.workers.input_transfer import send_inputs
from quantmill.tasks.workers.placement import Placement

_RESUMED = "resumed_at_step"
_EXPORT = "export"

logger = logging.getLogger("quantmill")


class CachedRunner:
    """Its artifacts are cache entries. `by` names the run, and `sweep` the sweep whose trials share this host."""

    def __init__(self, placement: Placement, workspace: Path, spool: Spool, by: str, sweep: str | None = None) -> None:
        exempt_imports()  # On a worker it is Prefect that has done the importing.
        self.placement, self.workspace, self.spool, self._sweep = placement, workspace, spool, sweep
        self.cache = Store(home() / "store", SharedStore(url) if (url := shared_url()) else None, workspace, by)
        self.queued: list[str] = []  # Flow runs that a sweep has already started on this run's stages.
        self._curves, self._tag_prefix = CurveReader(spool), "stage"

    @functools.cached_property
    def local(self) -> Settings:
        """The settings, with paths on this host."""
        settings = self.placement.settings
        local = with_local_paths(settings, self.workspace, lambda: self._fetch("example", {}, _example).folder)
        path, trust = str(local.model.path), local.model.trust
        if not is_model_folder(path) or is_chat_model(path):
            return local
        require_data(local)
        if (folder := open_folder(path, trust)).graphs:
            return local

        def export(draft: Path) -> str:
            (draft / _EXPORT).mkdir()
            return ", ".join(export_checkpoint(folder, str(settings.model.path), trust, draft / _EXPORT).graphs)

        with requiring_unchanged(stamps_of(folder.files())):
            key = {"checkpoint": folder.digest(code=trust), "trust": trust, "exporter": exporter_version()}
            return changed(local, model__path=str(self._fetch("checkpoint", key, export).folder / _EXPORT))

    def open_graph(self, name: str, settings: Settings) -> RunState:
        runner = CachedRunner(
            Placement(settings, self.placement.own_pool), self.workspace, self.spool, self.cache.by, self._sweep
        )
        runner._tag_prefix = f"stage.{Path(name).stem}"
        with devices.computing(self._sweep):
            return RunState(runner, settings, open_inputs(settings, self.workspace, is_quiet=True))

    def open_inputs(self, local: Settings) -> Inputs:
        with devices.computing(self._sweep), named_as(self.placement.settings.model.path, local.model.path):
            return open_inputs(local, self.workspace, written_to=[home()])

    def run(self, stage: Stage, state: RunState) -> Output:
        key = cache_key(stage, state, self.placement.hardware(stage)) | {"attempt": 0}
        while stage.is_timed and self._is_stale(self.cache.find(self.cache.name(stage.name, key))):
            key["attempt"] += 1
        if self.placement.is_here(stage):
            entry = self._fetch(stage.name, key, functools.partial(self._compute, stage, state))
        else:
            entry = self._from_pool(stage, state, self.cache.name(stage.name, key))
        output, history = read_result(entry)
        for step, metrics in history if entry.reused else ():
            self._curves.log(metrics, step)
        return output

    def load(self, name: str, artifacts: Mapping[str, Entry]) -> Any:
        return load_artifact(name, artifacts)

    def store(self, plan: Plan) -> Mapping[str, Entry]:
        """The key is the plan's content, so the stages after an unchanged edit are reused."""
        with tempfile.TemporaryDirectory(dir=self.workspace) as temporary:
            summary = save_result(StageResult("a plan of your own", plan.model, plan), Path(temporary))
            files = sorted(Path(temporary).iterdir())

            def move_in(folder: Path) -> str:
                for file in files:
                    shutil.move(file, folder)
                return summary

            entry = self._fetch("edit", {file.name: file_digest(file) for file in files}, move_in)
        return read_result(entry)[0].artifacts

    def submit(self, first: Stage, state: RunState | None = None) -> str:
        """Have a worker run `first` and what follows it on the same pool. Return the id of its flow run."""
        assert self.cache.shared is not None
        self.cache.share_again()
        settings, decisions = (state.settings, state.decisions) if state else (self.placement.settings, Decisions())
        request = {
            "stages": self.placement.run_on_one_pool(first, settings, decisions),
            "artifacts": {name: entry.name for name, entry in (state.artifacts if state else {}).items()},
            "decisions": dataclasses.asdict(decisions),
            "config": dataclasses.asdict(state.given if state else settings),
            "inputs": send_inputs(self.local, self.cache.shared, self.workspace, state.inputs.data if state else None),
            "engine": engine_digest(),
            "by": self.cache.by,
            "sweep": self._sweep,
        }
        return pools.submit(str(self.placement.pool_of(first)), request)

    def _is_stale(self, entry: Entry | None) -> bool:
        """A doubtful timing serves only the run that took it."""
        if entry is None or entry.by == self.cache.by:
            return False
        return bool(read_result(entry)[0].findings.details.get("latency", {}).get("doubt"))

    def _fetch(self, name: str, key: Mapping[str, Any], build: Builder) -> Entry:
        began = time.monotonic()
        entry = self.cache.fetch(name, key, build)
        if not entry.reused:
            release_memory()
        return self._logged(name, entry, "reused" if entry.reused else f"computed in {time.monotonic() - began:.1f} s")

    def _from_pool(self, stage: Stage, state: RunState, name: str) -> Entry:
        pool, shared = self.placement.pool_of(stage), self.cache.shared
        assert shared is not None
        while (entry := self.cache.find(name)) is None:
            queued = self.queued.pop() if self.queued else None
            run = queued or self.submit(stage, state)
            relay = functools.partial(self._curves.read, shared, run)
            try:
                pools.wait_for(run, shared, state.settings.placement.wait_seconds, relay)
            finally:
                self._curves.finish(shared, run)
            if not queued and self.cache.find(name) is None:
                raise TransientError(
                    f"The pool '{pool}' did not leave {stage.name} in the store. Give every host the same "
                    "QUANTMILL_STORE and the same code of your own, and leave the inputs unchanged during a run."
                )
        return self._logged(stage.name, entry, f"computed on {pool}" if entry.by == self.cache.by else "reused")

    def _logged(self, name: str, entry: Entry, how: str) -> Entry:
        logger.info("%-10s %-20s %s", name, how, entry.summary)
        self.spool.tag({f"{self._tag_prefix}.{name}": how.split()[0]})
        return entry

    def _compute(self, stage: Stage, state: RunState, folder: Path) -> str:
        for_runtime = stage.in_runtime and backend_of(state.settings.target).uses_cuda
        needs_device = stage.on_device or for_runtime
        on_device = devices.claimed_device(self.placement.device_of(stage), for_runtime) if needs_device else None
        with (
            # The key holds the hashes from the start of the run, and the stage reads the files again.
            requiring_unchanged(state.inputs.stamps),
            on_device or nullcontext(torch.device("cpu")) as device,
            (devices.timing if stage.is_timed else devices.computing)(self._sweep),
            watching_memory(stage.name, stage.on_device),
            ExitStack() as uploads,
        ):
            resumed: dict[str, float] = {}

            def checkpoints() -> Path:
                saved = self._checkpoints(state.inputs, folder)
                if shared := self.cache.shared:
                    name = f"{stage.name}/{folder.stem}"
                    uploads.enter_context(shared_checkpoints(shared, name, saved, state.inputs.stamps))
                if step := steps_done(saved):
                    logger.info("Resuming %s from the checkpoint at step %d", stage.name, step)
                    resumed[_RESUMED] = step
                    self.spool.log_metrics(resumed, step)
                return saved

            context = Context(
                state.settings,
                state.decisions,
                state.inputs,
                device,
                folder,
                True,
                checkpoints,
                self.spool.log_metrics,
            )
            result = stage.function(context, *map(state.load, stage.artifacts))
            if step := int(resumed.get(_RESUMED, 0)):
                summary, history = f"{result.summary}, resumed at step {step}", [*result.history, (step, resumed)]
                result = dataclasses.replace(result, summary=summary, history=history)
            return save_result(result, folder)

    def _checkpoints(self, inputs: Inputs, draft: Path) -> Path:
        """A killed run never checked its inputs, so its checkpoints count only while those files are untouched."""
        private = self.workspace, self.cache.root  # Downloads, which nobody else writes to.
        stamps = [stamp for file, stamp in inputs.stamps.items() if not any(map(file.is_relative_to, private))]
        (folder := checkpoints_beside(draft) / json_digest(sorted(stamps))[:16]).mkdir(exist_ok=True)
        return folder


def _example(folder: Path) -> str:
    from quantmill.example import write_example

    write_example(folder)
    return "a small CNN, trained on scikit-learn's digits"
