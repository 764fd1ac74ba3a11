"""One tool's figures on one model, gathered from the records in the work folder."""

import math
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.page import reason
from benchmarks.processes import Record, kept


@dataclass(frozen=True)
class Figures:
    failed: str | None = None  # Follows "The tool failed".
    score: float | None = None
    sqnr_db: float | None = None
    smaller: float | None = None
    speed: float | None = None  # Float time over this file's.
    keeps_interface: bool = False
    seconds: float | None = None
    peak_mb: float | None = None
    warnings: list[str] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)


def figures(folder: Path, tool: str) -> Figures | None:
    """Return None for a tool that has neither failed nor been scored."""
    made, scored = kept(folder / tool / "quantize.json") or {}, kept(folder / tool / "score.json")
    if "failed" in made:
        return Figures(f"to quantize: {reason(made['failed'])}")
    if scored is None:
        return None
    if "failed" in scored:
        return Figures(f"to give a usable file: {reason(scored['failed'])}")
    if scored["sqnr_db"] == math.inf:
        return Figures("to quantize anything: its file gives exactly the float outputs")
    source, times = float_record(folder), (kept(folder / "latency.json") or {}).get("ms", {})
    return Figures(
        score=scored.get("score"),
        sqnr_db=scored["sqnr_db"],
        smaller=source["bytes"] / scored["bytes"],
        speed=times["float"] / times[tool] if tool in times else None,
        keeps_interface=_keeps(source["interface"], scored["interface"]),
        seconds=made.get("seconds"),
        peak_mb=made.get("peak_mb"),
        warnings=(kept(folder / tool / "verified" / "quantize.json") or made).get("warnings", []),
        versions=made.get("versions", {}),
    )


def float_record(folder: Path) -> Record:
    return kept(folder / "float" / "score.json") or {}


def _keeps(source: list[list[list]], result: list[list[list]]) -> bool:
    """The inputs must be the same. Of an output, shape inference may come to know more than the source states."""
    (inputs, outputs), (new_inputs, new_outputs) = source, result
    if inputs != new_inputs or [port[:2] for port in outputs] != [port[:2] for port in new_outputs]:
        return False
    return all(
        len(old) == len(new) and all(size in (None, other) for size, other in zip(old, new, strict=True))
        for (_, _, old), (_, _, new) in zip(outputs, new_outputs, strict=True)
        if old
    )
