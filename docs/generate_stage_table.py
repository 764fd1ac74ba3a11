"""Rewrites the table of stages in architecture.md from their declarations: `python docs/generate_stage_table.py`."""

import inspect
from pathlib import Path

from quantmill.pipeline.chat_stages import CHAT_STAGES
from quantmill.pipeline.seq2seq_stages import SEQ2SEQ_STAGES
from quantmill.pipeline.stage import Stage
from quantmill.pipeline.stages import STAGES

PAGE = Path(__file__).with_name("architecture.md")
_START, _END = "<!-- stages -->", "<!-- /stages -->"


def page() -> str:
    """Return the page's own text with a fresh table."""
    text = PAGE.read_text(encoding="utf-8")
    header = "| Stage | Gives | Its cache key covers | `placement` | Runs on |\n|---|---|---|---|---|"
    usual, chat, seq2seq = (
        "\n".join([header, *map(_row, stages.values())]) for stages in (STAGES, CHAT_STAGES, SEQ2SEQ_STAGES)
    )
    tables = f"{usual}\n\nA [chat model](reference/chat.md) takes these instead:\n\n{chat}"
    tables += (
        "\n\n[An encoder and a decoder](reference/tasks.md#an-encoder-and-a-decoder) take these. After `trace`, each "
        f"graph goes from `load` to `verify` in a subflow.\n\n{seq2seq}"
    )
    return f"{text.partition(_START)[0]}{_START}\n\n{tables}\n\n{_END}{text.partition(_END)[2]}"


def _row(stage: Stage) -> str:
    covered = {
        "Artifacts": stage.artifacts,
        "Settings": [name for name in stage.settings if name[0] != "-"],
        "Except": [name[1:] for name in stage.settings if name[0] == "-"],
        "Samples": stage.samples,
        "Inputs": stage.inputs,
        "Decisions": stage.decisions,
        "Hardware": ["device"] * stage.on_device + ["processor", "runtime"] * stage.in_runtime,
    }
    key = " ".join(f"{kind}: {', '.join(f'`{name}`' for name in names)}." for kind, names in covered.items() if names)
    runs_on = ("`device`" if stage.on_device else "CPU") + ", alone" * stage.is_timed
    summary = " ".join((inspect.getdoc(stage.function) or "").split())
    return f"| `{stage.name}` | {summary} | {key} | `{stage.placement}` | {runs_on} |"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
