"""The text of `quantmill --help`."""

import json
import textwrap
from collections.abc import Iterator
from typing import Any

from quantmill.flows.config.arguments import GROUPS
from quantmill.flows.config.primary import defaults
from quantmill.settings import choice, choice_names

_USES = """\
Quantize an ONNX model, and prove the result in the runtime that will serve it.

usage: quantmill [key=value ...] [-m] [--config FILE] [--config-dir DIR] [--config-name NAME]
       quantmill inspect MODEL [key=value ...]
       quantmill compare [RUN ...] [--format table|csv|json]
       quantmill ui [--port PORT]
       quantmill deploy NAME [key=value ...] [--config FILE] [--pool POOL] [--cron CRON [--timezone TZ] | --interval S]
                        [--image IMAGE] [--job-variable KEY=VALUE] [--tag TAG] [--concurrency-limit N]
       quantmill cache [--older-than 30d] [--max-size 20GB] [--prune store,artifacts,runs,prefect,unlogged|all]
       quantmill log

Common uses:
  quantmill                                    the built-in example; needs no download
  quantmill inspect m.onnx                     what each op would get, and a command to start from
  quantmill model.path=m.onnx data.path=calib/ quantize to 8 bits, into out/
  quantmill ... eval.path=val/                 score the float and the quantized model on labelled data
  quantmill ... precision=w4a8 train=lsq       4-bit weights, trained to follow the float model
  quantmill ... "overrides=[{op_type: Gemm}]"  leave some layers in float
  quantmill ... search=auto gate.max_drop=1    find the fastest mix of precisions that loses at most a point
  quantmill ... -m calibration=minmax,mse      a sweep: one trial, subfolder and MLflow run a value
  quantmill ... gate.max_drop=1 model.name=net register the result in MLflow if it loses at most a point
  quantmill ... placement.train=gpu            train on the workers of a Prefect work pool
  quantmill +experiment=minilm                 download a sentence encoder and quantize it
  quantmill --config out/config.yaml           repeat an earlier run; any key=value changes it
  quantmill compare                            the latest sweep or runs, with the settings that differ
  quantmill log                                send MLflow the runs that it missed while it was down
  quantmill ui                                 browse and compare runs in MLflow

model.path is a file, hf://owner/repo/file.onnx, an s3:// URL, or an MLflow models:/ or runs:/ URI. data.path and
eval.path are folders of images or sounds, text or table files, or arrays (.npz: one array an input, samples on axis 0).
"""

_ENDING = """\
Options:
  -m, --multirun           run every combination of comma-separated values
  --config FILE            start from a saved config.yaml
  -cd, --config-dir DIR    look in this folder for experiments, choices and a config.yaml of your own
  -cn, --config-name NAME  start from this config of that folder
  -c, --cfg job|hydra|all  print the config and run nothing; also --resolve and --package KEY
  --info, --hydra-help     Hydra's search path, defaults, flags and groups
  -sc install=bash|fish    tab completion: eval "$(quantmill -sc install=bash)"
  --version, -h, --help

With -m:
  --objective NAME[,NAME]                            rank by these names of metrics.json; min:NAME or max:NAME turns one
  --pool POOL                                        compute the trials on a Prefect work pool
  hydra/launcher=joblib hydra.launcher.n_jobs=N      run N trials at once; also ray, submitit_local, submitit_slurm
  hydra/sweeper=optuna hydra.sweeper.n_trials=N      search values such as "interval(99.0,100.0)" for the objective
  hydra.sweeper.storage=sqlite:///study.db           keep that search, so that the same command goes on with it

Exit codes: 0 done, 2 bad input or config, 3 finished but missed a gate, 1 anything else.
State is kept under QUANTMILL_HOME. MLFLOW_TRACKING_URI and PREFECT_API_URL switch to your own servers, and
QUANTMILL_STORE to a stage store that hosts share.
"""


def help_text() -> str:
    choices = [f"  {'+' * (group == 'experiment')}{group}={'|'.join(choice_names(group))}" for group in GROUPS]
    widths = [f"{', '.join(choice('target', name)['precisions'])} on {name}" for name in choice_names("target")]
    choices.append(f"  precision=wNaM, the bits of weights and activations: {'; '.join(widths)}")
    return "\n".join([_USES, "Choices:", *choices, "", "Settings, with their defaults:", *_settings(), "", _ENDING])


def _settings() -> Iterator[str]:
    values = {name: value for name, value in defaults().items() if name not in ("format_version", "target")}
    sections = {name: value for name, value in values.items() if isinstance(value, dict)}
    yield _wrap("", {name: value for name, value in values.items() if name not in sections})
    for name, section in sections.items():
        yield _wrap(f"{name}.", section)


def _wrap(prefix: str, values: dict[str, Any]) -> str:
    # A section's method is what its group chooses, and is shown the way that it is typed.
    line = "  ".join(f"{prefix}{name}={_spelled(value)}".replace(".method=", "=") for name, value in values.items())
    return textwrap.fill(line, 116, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False)


def _spelled(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":")).replace('"', "")
