"""The settings of a whole run."""

import math
import re
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from quantmill.credentials import refuse_credentials
from quantmill.errors import InputError, require_choice, require_positive
from quantmill.settings.data import DataSettings, EvalSettings
from quantmill.settings.export import ExportSettings
from quantmill.settings.gate import GateSettings
from quantmill.settings.methods import CalibrationSettings, RefineSettings
from quantmill.settings.model_path import may_be_chat
from quantmill.settings.placement import PlacementSettings
from quantmill.settings.target import Target
from quantmill.settings.tracking import RegistrySettings, RunSettings
from quantmill.settings.training import TrainSettings
from quantmill.storage import require_readable

CONFIG_FORMAT = 1
POOR_SQNR_DB = 20.0  # Under this, a model often loses accuracy.
POOR_KL = 0.15  # Over this, a chat model changes about one top token in five.


@dataclass(frozen=True)
class ModelSettings:
    path: str | None = None
    trust: bool = False  # Allows formats whose loading can run code.
    name: str | None = None  # To register the result under, in MLflow.
    pin: dict[str, str] | None = None  # The alias or branch that was `given`, and the path that it `resolved` to.
    shapes: dict[str, Any] | None = None  # A size by the name of a free dimension, or a shape by that of an input.

    def __post_init__(self) -> None:
        if self.pin is not None and self.pin.keys() != {"given", "resolved"}:
            raise InputError("model.pin has the keys given and resolved. A run writes it: set it to null, or leave it.")
        if self.pin is not None and self.pin["resolved"] != self.path:  # It speaks of a path that was since replaced.
            object.__setattr__(self, "pin", None)
        if self.name is not None and not re.fullmatch(r"\w[\w. -]{0,200}", self.name):
            raise InputError(f"model.name cannot be '{self.name}'. Use letters, digits, spaces and . _ - only.")

    @property
    def resolved_from(self) -> str | None:
        return self.pin["given"] if self.pin else None


@dataclass(frozen=True)
class Override:
    """Sets the layers that match `name` (a shell-style pattern) and `op_type` to `precision`."""

    name: str | None = None
    op_type: str | None = None
    precision: str = "float"
    late: bool = False  # Applied to the refined model, as a search's are, and not before calibration.

    def __post_init__(self) -> None:
        if self.name is None and self.op_type is None:
            raise InputError("An entry of overrides selects nothing. Give it a name pattern, an op_type or both.")


@dataclass(frozen=True)
class SearchSettings:
    method: str = "none"
    objective: str = "speed"
    floor_db: float | None = POOR_SQNR_DB  # Under this, layers of an 8-bit model fall back to higher precision.
    margin_db: float | None = None  # By which a plan must clear gate.min_sqnr_db. By default, the samples decide.

    def __post_init__(self) -> None:
        require_choice("search.method", self.method, ["none", "auto"])
        require_choice("search.objective", self.objective, ["speed", "size"])
        if self.floor_db is not None and not math.isfinite(self.floor_db):
            raise InputError(f"search.floor_db is {self.floor_db}. Give a finite number, or null for no fallback.")
        if self.margin_db is not None and not 0 <= self.margin_db < math.inf:
            raise InputError(f"search.margin_db is {self.margin_db}. Give 0 or more, or null to have it estimated.")


@dataclass(frozen=True)
class VerifySettings:
    method: str = "auto"
    threads: int = 1

    def __post_init__(self) -> None:
        require_choice("verify.method", self.method, ["auto", "none"])
        require_positive("verify.threads", self.threads)


@dataclass(frozen=True)
class Settings:
    format_version: int = CONFIG_FORMAT
    model: ModelSettings = field(default_factory=ModelSettings)
    data: DataSettings = field(default_factory=DataSettings)
    eval: EvalSettings = field(default_factory=EvalSettings)
    precision: str = "w8a8"
    overrides: list[Override] = field(default_factory=list)
    calibration: CalibrationSettings = field(default_factory=CalibrationSettings)
    refine: RefineSettings = field(default_factory=RefineSettings)
    search: SearchSettings = field(default_factory=SearchSettings)
    train: TrainSettings = field(default_factory=TrainSettings)
    export: ExportSettings = field(default_factory=ExportSettings)
    verify: VerifySettings = field(default_factory=VerifySettings)
    gate: GateSettings = field(default_factory=GateSettings)
    placement: PlacementSettings = field(default_factory=PlacementSettings)
    registry: RegistrySettings = field(default_factory=RegistrySettings)
    run: RunSettings = field(default_factory=RunSettings)
    seed: int = 0
    device: str = "auto"
    output_dir: str = "out"
    target: Target = field(default_factory=Target)

    def __post_init__(self) -> None:
        require_readable("The config", self.format_version, CONFIG_FORMAT)
        refuse_credentials(asdict(self))
        unmeasured = [name for name in self.gate.stated() if name != "max_size_mb"]
        if unmeasured and self.verify.method == "none":
            raise InputError(f"gate.{unmeasured[0]} cannot be evaluated with verify=none. Use verify=auto.")
        if self.search.method == "auto" and not self.gate.stated() and self.search.floor_db is None:
            raise InputError("search=auto needs something to meet. State a gate, or a search.floor_db.")
        if self.search.method == "auto" and self.export.encodings is not None:
            raise InputError("export.encodings already holds a plan, so search=auto has none to find. Leave one out.")
        if may_be_chat(self.model.path) and self.precision not in self.target.known_precisions():
            raise InputError(f"A chat model has no kernel for the precision {self.precision}. Use w2, w4 or w8.")
        if (
            self.target.precision(self.precision).is_float16
            and (self.search.method, self.train.method) != ("none",) * 2
        ):
            raise InputError(
                "precision=fp16 quantizes nothing, so there is nothing to search or train. Leave those out."
            )
        self.export.require_fits(self.target, self.precision)
        for index, override in enumerate(self.overrides):
            if override.precision != "float":
                self.target.precision(override.precision, f"overrides[{index}].precision")
        if not re.fullmatch(r"cuda:\d+", self.device):
            require_choice("device", self.device, ["auto", "cpu", "cuda"])
        if not 0 <= self.seed < 2**32:
            raise InputError(f"seed is {self.seed}. Give a whole number from 0 to {2**32 - 1}.")
        if not self.output_dir:
            raise InputError("output_dir is empty. Name a folder for the results.")

    @property
    def needs_histograms(self) -> bool:
        """Whether cached statistics hold them. Named observers share one pass, and the default is spared its cost."""
        return self.calibration.method not in ("auto", "dynamic")

    @property
    def needs_hessians(self) -> bool:
        return self.refine.method in ("auto", "gptq")

    @property
    def tries_reconstruction(self) -> bool:
        """A reconstructed layer compensates for the errors before it, so it is wrong once a search removes those."""
        is_replanned = self.search.method == "auto" or any(override.late for override in self.overrides)
        bits, train = self.target.precision(self.precision).weight_bits, self.train
        trains_weights = train.method != "none" and train.delegate("weights") != "none"
        # Block-wise training does the same job, and under 4 bits it ends far worse from a reconstructed start.
        is_left_to_training = bits < 4 and trains_weights and train.scope != "model"
        return self.refine.reconstruct and bits < 8 and not (is_replanned or is_left_to_training)

    @property
    def allows_fallback(self) -> bool:
        precision, evaluates_nothing = (
            self.target.precision(self.precision),
            self.refine.method == self.verify.method == "none",
        )
        has_8_bits = precision.weight_bits == 8 and (precision.activation_bits or 8) >= 8
        return self.search.floor_db is not None and has_8_bits and not evaluates_nothing

    @property
    def training_score(self) -> dict[str, object] | None:
        """The score that training selects by, if any. `_target_` brings the user's code into the cache key."""
        if self.train.select != "score":
            return None
        own = {"_target_": self.eval.score} if self.eval.has_own_score else {}
        return {"score": self.eval.score, "output": self.eval.output, "higher": self.eval.higher_is_better, **own}

    @property
    def early_overrides(self) -> list[Override]:
        return [override for override in self.overrides if not override.late]


def with_pin(settings: Settings, resolved: str | None) -> Settings:
    """Return settings that name the version or commit to which `model.path` was resolved."""
    if (given := settings.model.path) is None or resolved is None or resolved == given:
        return settings
    return replace(settings, model=replace(settings.model, path=resolved, pin=dict(given=given, resolved=resolved)))


def unpinned(settings: Settings) -> Settings:
    """Return settings that follow the alias or branch again."""
    model = settings.model
    return replace(settings, model=replace(model, path=model.resolved_from or model.path))
