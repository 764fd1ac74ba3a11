"""Where a stage runs: in this process or on a work pool, and on which device."""

import itertools
from dataclasses import dataclass
from functools import cached_property

from quantmill.backends import backend_of
from quantmill.graph.io.model_folder import is_chat_model, open_folder
from quantmill.pipeline.chat_stages import CHAT_STAGES
from quantmill.pipeline.seq2seq_stages import SEQ2SEQ_STAGES, trace
from quantmill.pipeline.stage import Decisions, Stage
from quantmill.pipeline.stages import STAGES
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
        """An encoder and a decoder begin with a stage of their own. This may download a model's configs."""
        path = self.settings.model.path
        if is_chat_model(path):
            return list(CHAT_STAGES.values())
        generates = is_model_folder(path) and open_folder(str(path), self.settings.model.trust).generates
        return [*[trace] * generates, *STAGES.values()]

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

        if first.name in SEQ2SEQ_STAGES:  # The flow decides what follows each.
            return [first.name]
        order = list((CHAT_STAGES if first.name in CHAT_STAGES else STAGES).values())
        last = order.index(STAGES["verify"]) + 1 if decisions.shares is not None else None  # One graph is not timed.
        stages = itertools.takewhile(stays, order[order.index(first) : last])
        return [stage.name for stage in stages if self.pool_of(stage) == self.pool_of(first)]

    @property
    def _flow_device_setting(self) -> str:
        """Once a stage that could use a GPU is placed on a pool, `device` is for the pools."""
        pools = self.settings.placement.pools()
        is_placed = pools and any(self.pool_of(stage) for stage in self.stages if stage.on_device)
        return "cpu" if is_placed else self.settings.device
