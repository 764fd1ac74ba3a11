"""The typed schema of a run, shared by the command line and the Python API. It imports nothing heavy."""

from quantmill.settings.builder import build, changed, choice, choice_names
from quantmill.settings.data import DataSettings, EvalSettings
from quantmill.settings.export import ExportSettings
from quantmill.settings.gate import GateSettings
from quantmill.settings.methods import CalibrationSettings, RefineSettings
from quantmill.settings.precision import Precision
from quantmill.settings.run import (
    ModelSettings,
    Override,
    Settings,
    VerifySettings,
    unpinned,
    with_pin,
)
from quantmill.settings.target import Rule, Target
from quantmill.settings.training import TrainSettings

__all__ = [
    "CalibrationSettings",
    "DataSettings",
    "EvalSettings",
    "ExportSettings",
    "GateSettings",
    "ModelSettings",
    "Override",
    "Precision",
    "RefineSettings",
    "Rule",
    "Settings",
    "Target",
    "TrainSettings",
    "VerifySettings",
    "build",
    "changed",
    "choice",
    "choice_names",
    "unpinned",
    "with_pin",
]
