"""What the user sees. Names and messages are printed as they are, never read as markup."""

import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.table import Table
from rich.text import Text

from quantmill.credentials import redact
from quantmill.result import HEADLINES, TASK_SCORES, Result, cell

_NO_WRAPPING = 1000
# A row of the table: its label, the metrics of the float and the quantized model, and their format.
_ROWS = [
    ("SQNR", None, "sqnr_db", "{:.1f} dB"),
    ("SQNR, selections held", None, "held_sqnr_db", "{:.1f} dB"),
    ("KL", None, "kl", "{:#.3g}"),
    ("same top token", None, "same_top_token", "{:.1f}%"),
    ("size", "float_size_mb", "size_mb", "{:.3g} MB"),
    ("latency", "float_latency_ms", "latency_ms", "{:.3g} ms"),
    ("prefill", "float_prefill_tokens_per_s", "prefill_tokens_per_s", "{:.3g} tokens/s"),
    ("decoding", "float_decode_tokens_per_s", "decode_tokens_per_s", "{:.3g} tokens/s"),
]


class _Printer(logging.Handler):
    """Stage lines go to stdout. Warnings go to stderr, each once, however many trials raise it."""

    def __init__(self, prefix: str) -> None:
        super().__init__()
        self._prefix = prefix
        self._warned: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = redact(record.getMessage())
        if record.levelno < logging.WARNING:
            _progress(self._prefix + message)
        elif message not in self._warned:
            self._warned.add(message)
            # In one write, or parallel trials split each other's lines.
            print(f"warning: {message}\n", end="", file=sys.stderr, flush=True)


@contextmanager
def showing_log(prefix: str = "") -> Iterator[None]:
    """Print quantmill's own log, and keep the logs and warnings of its dependencies off the terminal."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    logger, printer, silence = logging.getLogger("quantmill"), _Printer(prefix), logging.NullHandler()
    level, logger.propagate = logger.level, False
    logger.setLevel(logging.INFO)
    logger.addHandler(printer)
    logging.getLogger().addHandler(silence)
    raising, logging.raiseExceptions = logging.raiseExceptions, False  # Prefect prints each log that it cannot send.
    try:
        with warnings.catch_warnings():
            if not sys.warnoptions:
                warnings.showwarning = lambda *_, **__: None  # A filter would lose to those that libraries add.
            yield
    finally:
        logging.raiseExceptions = raising
        logging.getLogger().removeHandler(silence)
        logger.removeHandler(printer)
        logger.setLevel(level)
        logger.propagate = True


def show_error(message: str) -> None:
    print(f"error: {redact(message)}", file=sys.stderr, flush=True)


def show_heading(text: str) -> None:
    _progress(f"\n{text}")


def discard_output() -> None:
    """For when the reader has gone, as after `| head`. Python flushes the stream again at exit, and would complain."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _progress(line: str) -> None:
    """That nobody reads it is no reason to stop the work."""
    try:
        print(f"{line}\n", end="", flush=True)
    except BrokenPipeError:
        discard_output()


def show_result(result: Result) -> None:
    metrics = result.metrics
    changes = {
        "size_mb": _ratio(metrics.get("size_ratio"), "smaller", "larger"),
        "latency_ms": _ratio(metrics.get("speedup"), "faster", "slower"),
        "decode_tokens_per_s": _ratio(metrics.get("speedup"), "faster", "slower"),
    }
    if "score" in metrics and "float_score" in metrics:
        changes["score"] = f"{metrics['score'] - metrics['float_score']:+.2f}"
    score = (f"score ({result.score_name})" if result.score_name else "score", "float_score", "score", "{:.2f}")
    # A task's agreement is its score without labels. That of the highest output is left to metrics.json.
    has_task = result.score_name in TASK_SCORES
    agreement = [("agreement", None, "agreement", "{:.1f}")] * has_task
    rows = [
        [label, cell(metrics, before, form), cell(metrics, after, form), changes.get(after, "")]
        for label, before, after, form in [score, *agreement, *_ROWS]
        if after in metrics
    ]
    show_table(["", "float", "quantized", "change"], rows)
    if "evidence_flaws" in metrics:
        print("These samples cannot show accuracy, so do not rely on the score or the SQNR. The warnings say why.")
    for note in result.notes:
        print(note)
    print(f"Wrote {', '.join(result.files)} to {result.output_dir}")
    print(f"MLflow run {result.run_id}; browse with: quantmill ui", flush=True)
    for miss in result.missed:
        show_error(miss)


def show_trials(
    ranked: Mapping[str, Result], failed: Sequence[str], front: Sequence[str], first: Sequence[str]
) -> None:
    """`first` are the metrics that lead the table."""
    names = [name for name in dict.fromkeys([*first, *HEADLINES]) if any(name in r.metrics for r in ranked.values())]
    columns = {name: HEADLINES.get(name, (name, "{:.4g}")) for name in names}
    rows = []
    for rank, (trial, result) in enumerate(ranked.items(), start=1):
        remark = "missed a gate" if result.missed else "Pareto" if trial in front else ""
        rows.append([trial, str(rank), *(cell(result.metrics, n, form) for n, (_, form) in columns.items()), remark])
    rows += [[trial, "failed"] for trial in failed]
    show_table(["trial", "rank", *(label for label, _ in columns.values()), ""], rows)


def _ratio(ratio: float | None, gain: str, loss: str) -> str:
    if not ratio:
        return ""
    return f"{ratio:.2f}x {gain}" if ratio >= 1 else f"{1 / ratio:.2f}x {loss}"


def show_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = Table(box=None, pad_edge=False, padding=(0, 2))
    for index, label in enumerate(header):
        table.add_column(Text(label), justify="right" if index else "left")
    for row in rows:
        table.add_row(*map(Text, row))
    Console(width=_NO_WRAPPING).print("", table, "", sep="")
