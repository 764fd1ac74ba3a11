"""The schema of a target file: what one runtime can run in integers."""

import math
from dataclasses import dataclass, field
from importlib.metadata import entry_points

from quantmill.errors import InputError, require_choice, suggest
from quantmill.plugins import Registry
from quantmill.settings.precision import Precision

_BIT_WIDTHS = range(2, 9)
_WRITTEN_AS = {"HardSwish": {"HardSigmoid", "Mul"}, "ReduceMean": {"GlobalAveragePool"}}
_REWRITTEN_FOR_WHOLE_GRAPHS = ("BatchNormalization", "LayerNormalization", "Gelu", "Gather", "Softmax")
BACKENDS = Registry[type]("target.runtime", "quantmill.backends")


@dataclass(frozen=True)
class Format:
    symmetric: bool = True
    signed: bool = True
    per_channel: bool = False
    power_of_two: bool = False
    block_size: int | None = None  # Of the weights under a rule with `blocks`.
    limits: list[int] | None = None  # The values that an integer kernel may meet, if fewer than the type holds.
    pair_limit: int | None = None  # The most that two neighbouring 8-bit weights may sum to, in magnitude.

    def __post_init__(self) -> None:
        if self.block_size is not None and self.block_size < 2:
            raise InputError(f"A block_size in the target is {self.block_size}. Give 2 or more.")
        if self.limits is not None and not (len(self.limits) == 2 and self.limits[0] <= 0 < self.limits[1]):
            raise InputError(f"The limits in the target are {self.limits}. Give [low, high], with low <= 0 < high.")
        if self.pair_limit is not None and self.pair_limit < 2:
            raise InputError(f"The pair_limit in the target is {self.pair_limit}. Give 128, or null for none.")


@dataclass(frozen=True)
class Rule:
    """How some op types are quantized. The first rule that fits an op applies."""

    ops: list[str] = field(default_factory=list)
    ports: list[str] = field(default_factory=list)
    always: bool = False  # Without a weight, an op is otherwise quantized only between quantized ops.
    dynamic: bool = False  # Whether the kernel can also work out its input's scale as it runs.
    blocks: bool = False  # Fits only where activations stay in float, and the weight's rows fill whole blocks.
    per_tensor: bool = False  # One scale for the weight, whatever the target allows elsewhere.
    least_bits: int | None = None  # Of the weight, whatever the precision.
    second_input_bits: int | None = None  # The most that the kernel takes for its second input, such as a gain.
    fuses: list[str] = field(default_factory=list)
    constraint: str | None = None
    fixed_range: list[float] | None = None

    def __post_init__(self) -> None:
        for port in self.ports:
            require_choice("A port in target.rules", port, ["input", "weight", "bias", "output", "skip"])
        for op_type in self.fuses:
            require_choice("An entry of fuses in target.rules", op_type, ["Add", "Clip", "Relu"])
        if not self.ops or not self.ports:
            raise InputError("A rule in target.rules does nothing. Give it both ops and ports.")
        if "skip" in self.ports and (self.ops, self.ports) != (["Add"], ["skip"]):
            raise InputError("Only an Add has a skip port, and then no other. Write {ops: [Add], ports: [skip]}.")
        if self.blocks and not (self.ports == ["weight"] and set(self.ops) <= {"Gemm", "MatMul"}):
            raise InputError("Blocks are for Gemm and MatMul, with ports: [weight]. Change the rule in target.rules.")
        _require_bit_width("A least_bits in target.rules", self.least_bits)
        _require_bit_width("A second_input_bits in target.rules", self.second_input_bits)
        if "bias" in self.ports and not ("input" in self.ports and ("weight" in self.ports or self.second_input_bits)):
            raise InputError("A bias takes its scale from the input and the weight. Add both to the rule's ports.")
        if self.dynamic and ("output" in self.ports or not set(self.ops) <= {"Gemm", "LSTM", "MatMul"}):
            raise InputError(
                "Only a Gemm, MatMul or LSTM with a float output can be dynamic. Change the rule in target.rules."
            )
        if self.constraint is not None:
            require_choice("A constraint in target.rules", self.constraint, ["same_as_input", "same_as_output"])
        if (self.constraint or self.fixed_range) and not {"input", "output"} <= set(self.ports):
            raise InputError("A constraint in target.rules ties an op's ports. Add input and output to its ports.")
        bounds = self.fixed_range
        if bounds is not None and not (len(bounds) == 2 and -math.inf < bounds[0] < bounds[1] < math.inf):
            raise InputError(f"A fixed_range in target.rules is {bounds}. Give [low, high], both finite.")

    def is_only_dynamic(self, op_type: str) -> bool:
        """A recurrent kernel has no static form, as it quantizes its state at each step."""
        return self.dynamic and op_type == "LSTM"


@dataclass(frozen=True)
class Target:
    name: str = ""
    runtime: str = "other"  # A backend's name, or the dotted path of its class.
    precisions: list[str] = field(default_factory=list)  # N and M stand for any bit width from 2 to 8.
    weights: Format = field(default_factory=Format)
    activations: Format = field(default_factory=Format)
    edge_bits: int | None = None  # The minimum bit width of the first and last layers.
    edge_share: float = 1.0  # The largest share of the weights that those may hold. The smallest go first.
    small_share: float = 0.0  # The smallest layers also get `edge_bits`, up to this share of the weights.
    table_bits: int | None = None  # The minimum bit width of embeddings.
    integer_kernels: bool = True  # False: the file is for measuring accuracy, and is not expected to be fast.
    whole_graph: bool = False  # There are no float kernels, so every op that has a rule is quantized.
    rules: list[Rule] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.backend_path()
        if self.activations.per_channel or self.activations.block_size:
            raise InputError("Activations have one scale a tensor. Take per_channel and block_size off them.")
        if self.activations.pair_limit is not None:
            raise InputError("Only weights have a pair_limit. Take it off target.activations.")
        if self.weights.symmetric and not self.weights.signed:
            raise InputError("Symmetric, unsigned weights cannot be negative. Set target.weights.signed=true.")
        if self.weights.block_size is None and any(rule.blocks for rule in self.rules):
            raise InputError("A rule in target.rules asks for blocks. Set target.weights.block_size.")
        _require_bit_width("target.edge_bits", self.edge_bits)
        for name in ("edge_share", "small_share"):
            if not 0 <= getattr(self, name) <= 1:
                raise InputError(f"target.{name} is {getattr(self, name)}. Give a share from 0 to 1.")
        _require_bit_width("target.table_bits", self.table_bits)
        for text in self.known_precisions():
            try:
                Precision.parse(text)
            except ValueError as error:
                raise InputError(f"In target.precisions, {error}. Correct it.") from error

    @property
    def rewritten_ops(self) -> list[str]:
        """The op types that it can quantize only in another form, into which loading rewrites them."""
        known = {op_type for rule in self.rules for op_type in rule.ops}
        split = [op_type for op_type, parts in _WRITTEN_AS.items() if op_type not in known and parts <= known]
        return split + list(_REWRITTEN_FOR_WHOLE_GRAPHS if self.whole_graph else ())

    def backend_path(self) -> str | None:
        """Return the dotted path of a third-party backend, or None for a built-in one. Nothing is imported."""
        if self.runtime in BACKENDS.names():
            return None
        installed = {entry.name: f"{entry.module}.{entry.attr}" for entry in entry_points(group="quantmill.backends")}
        if "." not in self.runtime:
            require_choice("target.runtime", self.runtime, [*BACKENDS.names(), *installed])
        return installed.get(self.runtime, self.runtime)

    def precision(self, text: str, key: str = "precision") -> Precision:
        """Parse `text`, refusing a precision that this target cannot run."""
        known = self.known_precisions()
        if text in known:
            return Precision.parse(text)
        if not known:
            raise InputError("The target lists no precisions. Give it some, as docs/reference/targets.md shows.")
        runs = ", ".join(self.precisions) + (" (N and M from 2 to 8)" if "N" in "".join(self.precisions) else "")
        raise InputError(f"{key}={text} does not run on target={self.name}, which runs {runs}. {suggest(text, known)}")

    def known_precisions(self) -> list[str]:
        return [
            pattern.replace("N", str(weight)).replace("M", str(activation))
            for pattern in self.precisions
            for weight in _BIT_WIDTHS
            for activation in _BIT_WIDTHS
        ]


def _require_bit_width(key: str, bits: int | None) -> None:
    if bits is not None and bits not in _BIT_WIDTHS:
        raise InputError(f"{key} is {bits}. Give a bit width from 2 to 8.")
