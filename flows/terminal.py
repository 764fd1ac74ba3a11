"""What the user sees. Names and messages are printed as they are, never read as markup."""

import io
import logging
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from quantmill.tasks.result import Result

_NO_WRAPPING = 1000
# A row of the table: its label, the metrics of the float and the quantized model, and their format.
_ROWS = [
    ("SQNR", None, "sqnr_db", "{:.1f} dB"),
    ("size", "float_size_mb", "size_mb", "{:.3g} MB"),
    ("latency", "float_latency_ms", "latency_ms", "{:.3g} ms"),
]
_TRIAL_COLUMNS = {
    "float_score": ("float score", "{:.2f}"),
    "score": ("score", "{:.2f}"),
    "sqnr_db": ("SQNR", "{:.1f} dB"),
    "size_ratio": ("size ratio", "{:.2f}x"),
    "speedup": ("speedup", "{:.2f}x"),
}


class _Printer(logging.Handler):
    """Stage lines go to stdout. Warnings go to stderr, each once, however many trials raise it."""

    def __init__(self) -> None:
        super().__init__()
        self._warned: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if record.levelno < logging.WARNING:
            print(message, flush=True)
        elif message not in self._warned:
            self._warned.add(message)
            print(f"warning: {message}", file=sys.stderr, flush=True)


@contextmanager
def showing_log() -> Iterator[None]:
    """Print quantmill's own log, and keep the logs and warnings of its dependencies off the terminal."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    logger, printer, silence = logging.getLogger("quantmill"), _Printer(), logging.NullHandler()
    level, logger.propagate = logger.level, False
    logger.setLevel(logging.INFO)
    logger.addHandler(printer)
    logging.getLogger().addHandler(silence)
    try:
        with warnings.catch_warnings():
            if not sys.warnoptions:
                warnings.showwarning = lambda *_, **__: None  # A filter would lose to those that libraries add.
            yield
    finally:
        logging.getLogger().removeHandler(silence)
        logger.removeHandler(printer)
        logger.setLevel(level)
        logger.propagate = True


def show_error(message: str) -> None:
    print(f"error: {message}", file=sys.stderr, flush=True)


def show_heading(text: str) -> None:
    print(f"\n{text}", flush=True)


def show_result(result: Result) -> None:
    metrics = result.metrics
    changes = {
        "size_mb": _ratio(metrics.get("size_ratio"), "smaller", "larger"),
        "latency_ms": _ratio(metrics.get("speedup"), "faster", "slower"),
    }
    if "score" in metrics and "float_score" in metrics:
        changes["score"] = f"{metrics['score'] - metrics['float_score']:+.2f}"
    score = (f"score ({result.score_name})" if result.score_name else "score", "float_score", "score", "{:.2f}")
    rows = [
        [label, _cell(metrics, before, form), _cell(metrics, after, form), changes.get(after, "")]
        for label, before, after, form in [score, *_ROWS]
        if after in metrics
    ]
    _show_table(["", "float", "quantized", "change"], rows)
    for note in result.notes:
        print(note)
    print(f"Wrote {', '.join(file.name for file in result.files)} to {result.files[0].parent}")
    print(f"MLflow run {result.run_id}; browse with: quantmill ui", flush=True)


def show_trials(outcomes: Mapping[str, Result | Exception], folder: Path) -> None:
    results = [outcome for outcome in outcomes.values() if isinstance(outcome, Result)]
    columns = {name: column for name, column in _TRIAL_COLUMNS.items() if any(name in r.metrics for r in results)}
    rows, failures = [], dict[str, list[str]]()
    for trial, outcome in outcomes.items():
        if isinstance(outcome, Result):
            rows.append([trial, *(_cell(outcome.metrics, name, form) for name, (_, form) in columns.items())])
        else:
            rows.append([trial, "failed"])
            failures.setdefault(str(outcome), []).append(trial)
    if results:
        _show_table(["trial", *(label for label, _ in columns.values())], rows)
        print(f"Wrote each trial to the subfolder of its name in {folder}")
        print("Each trial is an MLflow run; compare them with: quantmill ui", flush=True)
    for message, trials in failures.items():
        show_error(message if len(trials) == len(outcomes) else f"{', '.join(trials)}: {message}")


def _cell(metrics: Mapping[str, float], name: str | None, form: str) -> str:
    if name is None or name not in metrics:
        return ""
    return (form.replace(".3g", ".0f") if metrics[name] >= 100 else form).format(metrics[name])


def _ratio(ratio: float | None, gain: str, loss: str) -> str:
    if not ratio:
        return ""
    return f"{ratio:.2f}x {gain}" if ratio >= 1 else f"{1 / ratio:.2f}x {loss}"


def _show_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = Table(box=None, pad_edge=False, padding=(0, 2))
    for index, label in enumerate(header):
        table.add_column(Text(label), justify="right" if index else "left")
    for row in rows:
        table.add_row(*map(Text, row))
    Console(width=_NO_WRAPPING).print("", table, "", sep="")
