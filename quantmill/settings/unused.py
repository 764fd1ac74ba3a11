"""Warnings about settings that were given and will have no effect. The data readers check their own."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from quantmill.settings.methods import CUSTOM
from quantmill.settings.model_path import is_model_folder, may_be_chat
from quantmill.settings.run import Settings

_PLAN = ("precision", "overrides", "calibration", "refine", "search", "train")

_log = logging.getLogger("quantmill")


def warn_of_unused(given: Iterable[str], runs: Sequence[Settings]) -> None:
    """`given` are the dotted keys and the groups that the user set. In a sweep, a key is used if any trial uses it."""
    given, unused = list(given), [_unused(settings) for settings in runs]
    by_reason: dict[str, list[str]] = {}
    for key in dict.fromkeys(key for found in unused for key in found):
        is_given = any(f"{name}.".startswith(f"{key}.") or f"{name}.method" == key for name in given)
        reasons = [reason for found in unused if (reason := found.get(key))]
        if is_given and reasons and all(key in found for found in unused):
            by_reason.setdefault(reasons[0], []).append(key.removesuffix(".method"))
    for reason, keys in by_reason.items():
        _log.warning("%s %s no effect %s", ", ".join(keys), "have" if keys[1:] else "has", reason)


def dotted_keys(values: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in values.items():
        if isinstance(value, Mapping):
            yield from dotted_keys(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}"


def _unused(settings: Settings) -> dict[str, str | None]:
    """Return the reason for each key that the run ignores, or None where its value asks for nothing."""
    values, defaults = _flat(settings), _defaults()
    unused: dict[str, str | None] = {}
    for names, is_unused, reason in _rules(settings):
        for key, value in values.items() if is_unused else ():
            if key in names or key.partition(".")[0] in names:
                unused.setdefault(key, None if value in (defaults.get(key), None, "none") else reason)
    return unused


def _flat(settings: Settings) -> dict[str, Any]:
    return _two_levels(asdict(settings))


def _defaults() -> dict[str, Any]:
    fields = Settings.__dataclass_fields__.values()
    made = {item.name: item.default_factory() if callable(item.default_factory) else item.default for item in fields}
    return _two_levels({name: vars(value) if hasattr(value, "__dict__") else value for name, value in made.items()})


def _two_levels(values: dict[str, Any]) -> dict[str, Any]:
    flat = {name: value for name, value in values.items() if not isinstance(value, dict)}
    return flat | {f"{name}.{key}": item for name in values if name not in flat for key, item in values[name].items()}


def _rules(settings: Settings) -> list[tuple[Sequence[str], bool, str]]:
    """Each has keys or whole sections, whether this run ignores them, and why. The first that applies is reported."""
    train, precision = settings.train, settings.target.precision(settings.precision)
    searches, verifies = settings.search.method != "none", settings.verify.method != "none"
    is_weight_only = precision.activation_bits is None and not searches and not settings.overrides
    own_delegates, is_chat = bool(train.has_own_delegate()), may_be_chat(settings.model.path)
    return [
        (_PLAN, settings.export.encodings is not None, "with export.encodings, which holds the plan. Leave one out."),
        (
            ("refine.reconstruct", "search.objective", "search.margin_db"),
            bool(is_chat),
            "for a chat model. Leave it out.",
        ),
        (("train", "placement.train"), train.method == "none", "without training. Add train=lsq, pact or adaround."),
        (
            ("calibration.percentile", "train.activations", "train.drop", "train.clip_penalty"),
            is_weight_only,
            f"at precision={settings.precision}, which quantizes no activations. Use a wNaM precision.",
        ),
        (("train.clip_penalty",), train.delegate("activations") != "pact", "without PACT. Add train=pact."),
        (
            ("train.weight_rate",),
            train.delegate("weights") == "none" and not own_delegates,
            "with train.weights=none. Leave one out.",
        ),
        (
            ("train.augment", "train.task_weight", "train.epochs", "train.processes"),
            train.scope == "blocks",
            "in block-wise training. Use train.scope=both or model.",
        ),
        (("train.augment", "train.task_weight"), train.loss is not None, "with train.loss. Leave one out."),
        (("calibration.method",), settings.calibration.method == CUSTOM, "with calibration._target_. Leave one out."),
        (("refine.method",), settings.refine.method == CUSTOM, "with refine._target_. Leave one out."),
        (
            ("calibration.percentile",),
            settings.calibration.method not in ("auto", "percentile", CUSTOM),
            f"with calibration={settings.calibration.method}. Use calibration=percentile.",
        ),
        (("refine.reconstruct",), settings.refine.method != "auto", "without refine=auto. Leave it out."),
        (("placement.refine",), settings.refine.method == "none", "with refine=none. Leave one out."),
        (("search.objective", "search.margin_db"), not searches, "without a search. Add search=auto."),
        (
            ("search.floor_db",),
            not searches and min(precision.weight_bits, precision.activation_bits or 8) < 8,
            "under 8 bits, where no layer falls back by default. Add search=auto.",
        ),
        (
            ("search.floor_db",),
            not (searches or verifies) and settings.refine.method == "none",
            "with both refine=none and verify=none, which switch the default fallback off. Add search=auto.",
        ),
        (("verify.threads",), not (searches or verifies), "with verify=none, which times nothing. Use verify=auto."),
        (
            ("eval",),
            not (searches or verifies or settings.model.name or train.select == "score"),
            "on the metrics with verify=none, which scores nothing. Use verify=auto.",
        ),
        (("registry",), settings.model.name is None, "without a name to register under. Add model.name=NAME."),
        (("registry.alias",), settings.registry.promote == "never", "with registry.promote=never. Leave one out."),
        (
            ("model.trust",),
            not (is_model_folder(settings.model.path) or (settings.model.path or "").lower().endswith(".pt2")),
            "unless model.path is a .pt2 file or a checkpoint. Leave it out.",
        ),
        (("data.generated_share",), is_chat is False, "unless model.path is a chat model. Leave it out."),
        (
            ("placement.wait_seconds",),
            not settings.placement.pools(),
            "without a work pool. Place a stage on one, as in placement.train=POOL.",
        ),
    ]
