"""From Hydra's sweep syntax to Optuna's distributions, and from missed gates to its constraints."""

from collections.abc import Mapping, Sequence
from typing import Any

from hydra.core.override_parser.types import Override
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from quantmill.errors import InputError, first_line
from quantmill.flows.config.arguments import key_of, parse
from quantmill.result import Result
from quantmill.settings import GateSettings


def distributions(overrides: Sequence[str]) -> dict[str, BaseDistribution]:
    found = {}
    for override in overrides:
        try:
            if (parsed := parse(override)).is_sweep_override():
                found[key_of(override)] = _distribution(parsed)
        except ValueError as error:
            raise InputError(f"Optuna cannot search {override.lstrip('+')}: {first_line(error)}.") from error
    return found


def with_values(overrides: Sequence[str], values: Mapping[str, Any]) -> list[str]:
    return [
        f"{word.partition('=')[0]}={values[key_of(word)]}" if key_of(word) in values else word for word in overrides
    ]


def violations(gate: GateSettings, result: Result) -> dict[str, float]:
    """Return 0 for a gate that is met. For another, return the gap as a share of the bound, to guide the sampler."""
    metrics, found = result.metrics, {}
    drop = result.score_sign * (metrics.get("float_score", 0) - metrics.get("score", 0))
    for name, bound in gate.stated().items():
        value = drop if name == "max_drop" else metrics.get(name.partition("_")[2], bound)
        gap = (bound - value if name.startswith("min_") else value - bound) / (abs(bound) or 1)
        is_missed = any(sentence.startswith(f"gate.{name}=") for sentence in result.missed)
        found[f"gate.{name}"] = 0.0 if not is_missed else gap if gap > 0 else 1.0  # The last could not be measured.
    return found


def _distribution(override: Override) -> BaseDistribution:
    """As in Hydra's plugin, a range includes its end, and whole bounds give whole values."""
    sweep: Any = override.value()
    if override.is_interval_sweep():
        low, high, options = sweep.start, sweep.end, {"log": "log" in sweep.tags}
    elif override.is_range_sweep() and not sweep.shuffle and sweep.step > 0:
        low, high, options = sweep.start, sweep.stop, {"step": sweep.step}
    else:
        pairs = zip(override.sweep_iterator(), override.sweep_string_iterator(), strict=True)
        if getattr(sweep, "shuffle", False):  # Each pass has its own order, and a stored study needs the same one.
            return CategoricalDistribution(sorted(override.sweep_string_iterator()))
        return CategoricalDistribution([value if isinstance(value, int | float) else text for value, text in pairs])
    is_whole = not any(isinstance(number, float) for number in (low, high, *options.values()))
    return IntDistribution(low, high, **options) if is_whole else FloatDistribution(low, high, **options)
