"""All that the report knows of a run."""

from collections.abc import Sequence
from dataclasses import dataclass

from quantmill.data import Split
from quantmill.findings import Findings
from quantmill.graph import SourceModel
from quantmill.settings import Settings


@dataclass(frozen=True)
class Run:
    findings: Findings
    settings: Settings
    missed: Sequence[str]  # A sentence for each missed gate, which begins with its key.
    source: SourceModel
    data: Split
    in_memory: Sequence[str] = ()  # Those of "model", "data" and "eval" that have no path to run again from.

    @property
    def is_verified(self) -> bool:
        return "sqnr_db" in self.findings.metrics or "kl" in self.findings.metrics

    @property
    def is_chat(self) -> bool:
        return "chat_layers" in self.findings.details

    def misses(self, gate: str) -> str | None:
        return next((sentence for sentence in self.missed if sentence.startswith(f"gate.{gate}=")), None)
