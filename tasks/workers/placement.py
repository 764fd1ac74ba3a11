"""Where a stage runs: in this process or on a work pool, and on which device."""

import itertools
from dataclasses import dataclass
from functools import cached_property

from quantmill.backends import backend_of
from quantmill.pipeline.chat_stages import stages_for
from quantmill.pipeline.stage import Decisions, Stage
from quantmill.settings import Settings
from quantmill.settings.model_path import is_model_folder
from quantmill.tasks.cache.fingerprint import processor
from quantmill.tasks.workers import devices


@dataclass(frozen=True)
class Placement:
    settings: Settings
    own_pool: str | None = None  # The pool that this process works for. Stages placed on it run here.

    @cached_property
    def stages(self) -> list[Stage]:
        return list(stages_for(is_model_folder(self.settings.model.path)).values())

    def pool_of(self, stage: Stage) -> str | None:
        return self.settings.placement.pools().get(stage.placement)

    def is_here(self, stage: Stage) -> bool:
        return self.pool_of(stage) in (None, self.own_pool)

    def device_of(self, stage: Stage) -> str:
        return self.settings.device if self.pool_of(stage) else self._flow_device_setting

    @cached_property
    def flow_device(self) -> str:
        """The name of the device in the flow's own process."""
        return devices.device_name(self._flow_device_setting)

    def hardware(self, stage: Stage) -> list[str]:
        """What a cache key says of the hardware. A pool goes by its name, so that it need not be asked."""
        if not (stage.on_device or stage.in_runtime):
            return []
        if pool := self.pool_of(stage):
            return ["pool", pool, self.settings.device]
        return [self.flow_device, *([processor(), str(backend_of(self.settings.target).version())] * stage.in_runtime)]

    def run_on_one_pool(self, first: Stage, settings: Settings, decisions: Decisions) -> list[str]:
        """Name `first` and the stages after it that its worker can run too, which saves a round trip for each."""

        def stays(stage: Stage) -> bool:
            return self.pool_of(stage) == self.pool_of(first) or not stage.when(settings, decisions)

        stages = itertools.takewhile(stays, self.stages[self.stages.index(first) :])
        return [stage.name for stage in stages if self.pool_of(stage) == self.pool_of(first)]

    @property
    def _flow_device_setting(self) -> str:
        """Once a stage that could use a GPU is placed on a pool, `device` is for the pools."""
        is_placed = any(self.pool_of(stage) for stage in self.stages if stage.on_device)
        return "cpu" if is_placed else self.settings.device
