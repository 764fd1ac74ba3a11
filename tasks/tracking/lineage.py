"""Where a run's file came from: its source, its samples, and the machine and commit that made it."""

import json
import os
import platform
import re
import subprocess
from contextlib import suppress

import torch
import yaml

from quantmill.pipeline.inputs import Inputs
from quantmill.result import HEADLINES, Result, cell
from quantmill.settings import Settings
from quantmill.tasks.cache.fingerprint import processor
from quantmill.tasks.tracking.mlflow_spool import Spool

_EXAMPLE = "the built-in example"


def input_hashes(inputs: Inputs) -> dict[str, str | None]:
    return {"hash.model": inputs.source.digest, "hash.data": inputs.data.digest, "hash.eval": inputs.data.eval_digest}


def host_tags() -> dict[str, str | None]:
    """The commit is that of the folder which the run started in: the user's configs and plugins, as a rule."""
    named = re.search(r"^model name\s*: (.+)", processor(), re.MULTILINE)
    commit = None
    with suppress(OSError):  # There may be no git.
        found = subprocess.run(["git", "rev-parse", "-q", "--verify", "HEAD"], capture_output=True, text=True)
        commit = found.stdout.strip()
    return {
        "host.name": platform.node(),
        "host.processor": named[1] if named else platform.processor() or platform.machine(),
        "host.cores": str(os.cpu_count()),
        "host.threads": str(torch.get_num_threads()),
        "mlflow.source.git.commit": commit,
    }


def log_lineage(spool: Spool, settings: Settings, inputs: Inputs) -> None:
    data, model = inputs.data, settings.model
    used = len({*data.fit.indices, *data.select.indices, *([] if data.has_eval else data.verify.indices)})
    given = settings.data.path or settings.data.loader.get("_target_")
    spool.datasets = [_dataset("calibration", given, data.digest, used)] if given or inputs.chat is None else []
    if data.eval_digest:
        spool.datasets.append(_dataset("evaluation", settings.eval.path, data.eval_digest, len(data.verify)))
    spool.source_model = source_model_id(settings, inputs)
    spool.tag({"source.uri": model.path or _EXAMPLE, "source.given": model.resolved_from})
    spool.tag(input_hashes(inputs))


def source_model_id(settings: Settings, inputs: Inputs) -> str | None:
    if (settings.model.path or "").startswith(("models:/", "runs:/")):
        with suppress(OSError, LookupError, TypeError, yaml.YAMLError):  # A bare file in a run is no logged model.
            return str(yaml.safe_load(inputs.source.path.with_name("MLmodel").read_bytes())["model_id"])
    return None


def _dataset(context: str, uri: str | None, digest: str, samples: int) -> dict[str, str]:
    return {
        "context": context,
        "name": (uri or "example").rstrip("/").rpartition("/")[2][:200] or context,
        "digest": digest[:32],  # MLflow takes 36 characters.
        "source_type": "s3" if (uri or "").startswith("s3://") else "local",
        "source": json.dumps({"uri": uri or _EXAMPLE}),
        "profile": json.dumps({"num_rows": samples}),
    }


def describe_model(settings: Settings, result: Result) -> str:
    """Return Markdown, as MLflow's pages take a description for that. The user's words are set as code."""
    model, shown = settings.model, {name: item for name, item in HEADLINES.items() if name in result.metrics}
    source = _code(model.path or "example") + (f" (then {_code(model.resolved_from)})" if model.resolved_from else "")
    training = "" if settings.train.method == "none" else f" and trained with {settings.train.method}"
    figures = ", ".join(f"{label} {cell(result.metrics, name, form)}" for name, (label, form) in shown.items())
    return f"{source}, quantized to {settings.precision} for {_code(settings.target.name)}{training}: {figures}."


def _code(text: str) -> str:
    return "`" + re.sub(r"[`\n\r]", " ", text[:1000]) + "`"
