"""Fills the page's templates."""

import base64
import hashlib
import html
import logging
from functools import cache
from importlib.util import find_spec
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

from quantmill.data.source import counted
from quantmill.errors import first_line
from quantmill.settings.model_path import is_model_folder
from quantmill.settings.run import POOR_KL, POOR_SQNR_DB
from quantmill.stages.report import charts
from quantmill.stages.report.advice import advise
from quantmill.stages.report.answers import changed_answers
from quantmill.stages.report.commands import command
from quantmill.stages.report.run import Run
from quantmill.stages.report.verdict import latency_reading, score_reading, verdict

if TYPE_CHECKING:
    import jinja2

_TEMPLATES = Path(__file__).parent / "templates"
_COSTS = {"speed": ("latency_ms", "latency, ms"), "size": ("size_mb", "size, MB")}

_log = logging.getLogger("quantmill")


def render(run: Run) -> str:
    """Return report.html. The model is worth more than its report, so a fault here is only a warning."""
    try:
        name, context = ("chat.html", _chat_context) if run.is_chat else ("page.html", _context)
        return _environment().get_template(name).render(_shared_context(run) | context(run))
    except Exception as error:
        problem = f"The report could not be made ({type(error).__name__}: {first_line(error)}). See metrics.json."
        _log.warning("%s", problem)
        return f'<!doctype html><meta charset="utf-8"><title>quantmill</title><p>{html.escape(problem)}</p>\n'


@cache
def _environment() -> "jinja2.Environment":
    import jinja2

    loader = jinja2.FileSystemLoader(_TEMPLATES)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "ensure_ascii": False}
    environment.filters |= {"figure": _figure, "counted": counted, "percent": _percent}
    return environment


def _shared_context(run: Run) -> dict[str, Any]:
    findings, settings = run.findings, run.settings
    return {
        "run": run,
        "settings": settings,
        "metrics": findings.metrics,
        "details": findings.details,
        "model": _model_name(run),
        "warnings": findings.warnings,
        "verdict": verdict(run),
        "again": command(run, [], "again"),
        "style": (_TEMPLATES / "style.css").read_text(encoding="utf-8"),
    }


def _chat_context(run: Run) -> dict[str, Any]:
    formats: dict[str, list[str]] = {}
    for layer in run.findings.details["chat_layers"]:
        label = f"at {layer['bits']} bits, in blocks of {layer['block_size']}" if layer["bits"] else "in float"
        formats.setdefault(label, []).append(layer["name"])
    words = ["search=auto", f"gate.max_size_mb={1.2 * run.findings.metrics['size_mb']:.4g}"]
    has_room = any((layer["bits"] or 8) < 8 for layer in run.findings.details["chat_layers"])
    return {"formats": formats, "poor_kl": POOR_KL, "larger": has_room and command(run, words, "next")}


def _context(run: Run) -> dict[str, Any]:
    findings, script = run.findings, (_TEMPLATES / "page.js").read_text(encoding="utf-8")
    return {
        "score": score_reading(run),
        "latency": latency_reading(run),
        "safe_db": POOR_SQNR_DB,
        "charts": charts if run.is_verified and find_spec("pygal") else None,
        "search_cost": _search_cost(findings.details.get("search")),
        "changed": changed_answers(run) if "task" in findings.details else _changed_samples(run),
        "advice": [(item, item.words and command(run, item.words, "next")) for item in advise(run)],
        "script": script,
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    }


def _model_name(run: Run) -> str:
    if "model" in run.in_memory:
        return "A model from Python"
    given = run.settings.model
    if run.is_chat or (is_model_folder(given.path) and not given.name):
        return "/".join(PurePath(str(given.path)).parts[-2:]).partition("@")[0]
    return given.name or ("/".join(PurePath(given.path).parts[-2:]) if given.path else "The built-in example")


def _search_cost(search: dict[str, Any] | None) -> tuple[str, str] | None:
    """Return what the trials are drawn against: the search's own cost, or else one that they all have."""
    if not search or not search["trials"]:
        return None
    costs = [_COSTS.get(search["objective"]), _COSTS["size"], ("changed", "layers changed")]
    trials = search["trials"]
    return next(cost for cost in costs if cost and all(trial[cost[0]] is not None for trial in trials))


def _changed_samples(run: Run) -> list[dict[str, Any]]:
    """Names are looked up only now, since stored findings serve all data of the same content."""
    samples = run.data.verify
    names = dict(enumerate(samples.source.classes))
    return [
        change
        | {"name": samples.source.name(int(samples.indices[change["position"]]))}
        | {key: names.get(change[key], change[key]) for key in ("before", "after", "label") if key in change}
        for change in run.findings.details.get("changed", {}).get("samples", ())
    ]


def _figure(number: float) -> str:
    return f"{number:,.0f}" if abs(number) >= 100 else f"{number:#.3g}" if number else "0"


def _percent(share: float) -> str:
    if 0 < share < 0.001:
        return "under 0.1%"
    return f"{share:.1%}" if 0 < share < 0.1 or 0.99 < share < 1 else f"{share:.0%}"
