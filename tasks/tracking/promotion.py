"""Decides whether a registered version takes the alias from its holder."""

import json
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from quantmill.chat.folder import ExportFolder
from quantmill.errors import InputError
from quantmill.graph import open_model
from quantmill.pipeline.inputs import Inputs
from quantmill.settings import Settings, unpinned
from quantmill.settings.tracking import DEFAULT_ALIAS
from quantmill.storage import json_digest, require_readable, requiring_unchanged
from quantmill.tasks.faults import is_transient
from quantmill.tasks.sources import local_model, resolve, unversioned
from quantmill.tasks.tracking.paired_test import (
    Comparison,
    Incomparable,
    compare_chat_folders,
    compare_files,
    compare_generators,
)

_TRIED_TAG = "hash.contest"  # On a version: a hash for each promotion that it has tried.
_TRIES_KEPT = 64
_HISTORY_FORMAT = 1
_FORCE = "To move it anyway, use registry.promote=always."

logger = logging.getLogger("quantmill")


@dataclass(frozen=True)
class Candidate:
    settings: Settings
    inputs: Inputs
    run_id: str
    file: Path  # Of several graphs, only its folder counts.
    workspace: Path
    chat_reference: Callable[[], tuple[ExportFolder, list[np.ndarray]]] | None = None  # The float model, and text.


@dataclass(frozen=True)
class _Origin:
    """What a version was made from and for. Nothing is known of one that quantmill did not make."""

    target: str | None
    source: str | None
    digest: str | None


@dataclass
class _History:
    """What the runs on one alias remember, in a tag of the registered model."""

    promoted: str | None  # The version that a run last gave the alias to. Any other holder is a person's choice.
    sources: dict[str, tuple[str | None, int]]  # By a hash of `model.path`: its content, and how often that changed.


def promote(client: MlflowClient, candidate: Candidate, version: ModelVersion) -> str:
    """Move the alias if that is due, and return a line that says why or why not."""
    settings, name, number = candidate.settings, version.name, str(version.version)
    alias, mode, digest = settings.registry.alias, settings.registry.promote, candidate.inputs.source.digest
    if mode == "never":
        return "No alias moves, as registry.promote is never."
    registered, history_tag = client.get_registered_model(name), f"quantmill.alias.{alias}"
    history = _read_history(registered.tags.get(history_tag))
    holder = str(registered.aliases[alias]) if alias in registered.aliases else None
    given = settings.model.resolved_from
    is_current = _is_current(given, settings.model.path) if given else None  # None where the source follows nothing.

    key = json_digest(unpinned(settings).model.path)[:16]
    # Versions from before there was a history show the source that was seen last: the newest one's.
    seen, changes = history.sources.get(key) or (digest if history.sources else _newest_source(client, name), 0)
    if is_current is not False:
        history.sources[key] = digest, (changes := changes + (seen not in (digest, None)))
    attempt, tried = _attempt(candidate, changes), version.tags.get(_TRIED_TAG, "").split()
    theirs = _origin(client, client.get_model_version(name, holder)) if holder and holder != number else None
    if theirs and theirs.digest not in (digest, None):
        logger.warning(
            "%s@%s was version %s as this run began, which comes from another source: %s (%s), not %s (%s).",
            *(name, alias, holder, theirs.source, str(theirs.digest)[:8], settings.model.path or "example", digest[:8]),
        )

    if holder == number:
        wins, line = False, f"It is the {alias}."
    elif attempt in tried and not (mode == "always" and holder and holder == history.promoted):
        # An unchanged run tries no second time, and so never undoes what a person has done to the alias.
        wins, line = False, f"Nothing has changed since it last tried for {alias}, which stays as it is."
    elif theirs is None:
        wins, line = True, f"It is the {alias}."
    else:
        wins, reason = _challenge(candidate, str(holder), theirs, is_current)
        line = f"It is the new {alias}: {reason}" if wins else f"Version {holder} stays {alias}: {reason}"
    if wins:
        client.set_registered_model_alias(name, alias, number)
        history.promoted = number
    if attempt not in tried:
        client.set_model_version_tag(name, number, _TRIED_TAG, " ".join([*tried, attempt][-_TRIES_KEPT:]))
    history.sources = dict(list(history.sources.items())[-_TRIES_KEPT:])
    client.set_registered_model_tag(name, history_tag, json.dumps({"format_version": _HISTORY_FORMAT, **vars(history)}))
    return line


def _challenge(candidate: Candidate, holder: str, theirs: _Origin, is_current: bool | None) -> tuple[bool, str]:
    settings, inputs = candidate.settings, candidate.inputs
    if theirs.target not in (settings.target.name, None):
        remedy = "Give each target a registry.alias or a model.name of its own."
        return False, f"it is for {theirs.target}, and this one is for {settings.target.name}. {remedy}"
    is_always = settings.registry.promote == "always"
    if is_always and theirs.target:
        return True, "registry.promote is always."
    try:
        held = _download(f"models:/{settings.model.name}/{holder}", candidate.workspace)
        if theirs.target is None and _digest_of(held, candidate.workspace) == inputs.source.digest:
            return False, "it is the float model itself. Register under another model.name."
        written = Path(settings.output_dir).absolute()
        with requiring_unchanged({path: stamp for path, stamp in inputs.stamps.items() if path.parent != written}):
            found = None if is_always else _compare(candidate, held)
    except Incomparable as error:
        if not is_always:
            logger.warning("%s version %s cannot be measured on these samples: %s", settings.model.name, holder, error)
            return False, f"the two cannot be compared. {_FORCE}"
        found = None
    if found is None:
        return True, "registry.promote is always."
    if theirs.target is None:
        return False, f"no run of quantmill says which target it is for. {_FORCE}"

    given, path = settings.model.resolved_from, settings.model.path
    is_other_source = theirs.digest != inputs.source.digest
    if is_other_source and given and unversioned(theirs.source) == unversioned(given):
        if is_current:
            return True, f"{given} is now {path}, and version {holder} comes from another version."
        return False, f"this one comes from {path}, which is not known to be {given} now. {_FORCE}"
    samples = "eval.path" if inputs.data.has_eval else "the held-out samples"
    samples += ", against this run's float model," * is_other_source
    if _is_better(found, is_other_source):
        return True, f"on {samples} it has {found.words('ours')}, and version {holder} has {found.words('theirs')}."
    leading = found.score or found.closeness
    chance = " That lead could be chance." * bool(leading and leading.is_no_worse and leading.ours != leading.theirs)
    figures = f"on {samples} it has {found.words('theirs')}, and this one has {found.words('ours')}."
    return False, figures + chance + f" {_FORCE}" * is_other_source


def _compare(candidate: Candidate, held: Path) -> Comparison:
    if candidate.inputs.generates:
        return compare_generators(candidate.file.parent, held, candidate.inputs, candidate.settings.eval)
    if candidate.inputs.chat is None or candidate.chat_reference is None:
        return compare_files(candidate.file, held, candidate.inputs, candidate.settings.eval)
    return compare_chat_folders(candidate.file.parent, held, *candidate.chat_reference())


def _is_better(found: Comparison, is_other_source: bool) -> bool:
    """The SQNR is against this run's float model, so it breaks no tie with a file that was made from another."""
    is_closer = found.closeness is not None and found.closeness.is_clear_win
    if found.score is None:
        return is_closer
    return found.score.is_clear_win or (found.score.is_no_worse and is_closer and not is_other_source)


def _attempt(candidate: Candidate, source_changes: int) -> str:
    """Hash all that a promotion depends on but the holder. The defaults add nothing, as in the released tags."""
    evaluation, registry, inputs = candidate.settings.eval, candidate.settings.registry, candidate.inputs
    scoring = evaluation.score, evaluation.output, evaluation.higher_is_better
    rules = [registry.alias, registry.promote, source_changes]
    more = [] if rules == [DEFAULT_ALIAS, "better", 0] else rules
    return json_digest([inputs.source.digest, inputs.data.verify.digest, scoring, *more])


def _read_history(text: str | None) -> _History:
    content = json.loads(text or "{}")
    require_readable("The alias's history in the registry", content.get("format_version", 1), _HISTORY_FORMAT)
    return _History(content.get("promoted"), content.get("sources", {}))


def _origin(client: MlflowClient, version: ModelVersion) -> _Origin:
    """A version without the tags was registered by an earlier quantmill or by hand, and its run may know."""
    if "param.target" in (tags := version.tags):
        return _Origin(tags["param.target"], tags.get("source.uri"), tags.get("hash.model"))
    try:
        run = client.get_run(version.run_id).data if version.run_id else None
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        run = None
    if run is None or "version.quantmill" not in run.tags:
        return _Origin(None, None, None)
    source = run.tags.get("source.uri") or run.params.get("model.path")
    return _Origin(run.params.get("target"), source, run.tags.get("hash.model"))


def _newest_source(client: MlflowClient, name: str) -> str | None:
    [newest] = client.search_model_versions(f"name = '{name}'", max_results=1, order_by=["version_number DESC"])
    return _origin(client, newest).digest


def _is_current(given: str, resolved: str | None) -> bool:
    """A replay, or a run that was overtaken, must not pass for the source's latest state."""
    try:
        return resolve(given) == resolved
    except InputError as error:
        if is_transient(error):
            raise
        return False


def _download(uri: str, workspace: Path) -> Path:
    try:
        return Path(local_model(uri, workspace))
    except InputError as error:
        if is_transient(error):
            raise
        raise Incomparable(str(error).partition(". ")[0]) from error


def _digest_of(file: Path, workspace: Path) -> str | None:
    with suppress(InputError):  # It is quantized, or no model.
        return open_model(file, workspace=workspace).digest
    return None
