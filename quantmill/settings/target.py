"""The schema of a target file: what one runtime can run in integers."""

from dataclasses import dataclass, field

from quantmill.errors import InputError, require_choice, suggest
from quantmill.settings.precision import Precision

ANY_WIDTH = range(2, 9)


@dataclass
class Format:
    symmetric: bool = True
    signed: bool = True
    per_channel: bool = False
    power_of_two: bool = False


@dataclass
class Rule:
    """How some op types are quantized. The first rule that fits an op applies."""

    ops: list[str] = field(default_factory=list)
    ports: list[str] = field(default_factory=list)
    always: bool = False  # Without a weight, an op is otherwise quantized only between quantized ops.
    dynamic: bool = False  # Whether the kernel can also work out its input's scale as it runs.
    fuses: list[str] = field(default_factory=list)
    constraint: str | None = None
    fixed_range: list[float] | None = None

    def __post_init__(self) -> None:
        for port in self.ports:
            require_choice("A port in target.rules", port, ["input", "weight", "bias", "output"])
        if "bias" in self.ports and not {"input", "weight"} <= set(self.ports):
            raise InputError("A bias takes its scale from the input and the weight. Add both to the rule's ports.")
        if self.dynamic and ("output" in self.ports or not set(self.ops) <= {"Gemm", "MatMul"}):
            raise InputError(
                "Only a Gemm or MatMul with a float output can be dynamic. Change the rule in target.rules."
            )
        if self.constraint is not None:
            require_choice("A constraint in target.rules", self.constraint, ["same_as_input", "same_as_output"])
        if (self.constraint or self.fixed_range) and not {"input", "output"} <= set(self.ports):
            raise InputError("A constraint in target.rules ties an op's ports. Add input and output to its ports.")
        if self.fixed_range is not None and (len(self.fixed_range) != 2 or self.fixed_range[0] >= self.fixed_range[1]):
            raise InputError(f"A fixed_range in target.rules is {self.fixed_range}. Give [low, high].")


@dataclass
class Target:
    name: str = ""
    precisions: list[str] = field(default_factory=list)  # N and M stand for any width from 2 to 8.
    weights: Format = field(default_factory=Format)
    activations: Format = field(default_factory=Format)
    edge_bits: int | None = None  # The least width of the first and last layers.
    integer_kernels: bool = True  # False: the file is for measuring accuracy, and is not expected to be fast.
    rules: list[Rule] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.activations.per_channel:
            raise InputError("Activations have one scale a tensor. Set target.activations.per_channel=false.")

    def precision(self, text: str, key: str = "precision") -> Precision:
        """Parse `text`, refusing a precision that this target cannot run."""
        known = [
            pattern.replace("N", str(weight)).replace("M", str(activation))
            for pattern in self.precisions
            for weight in ANY_WIDTH
            for activation in ANY_WIDTH
        ]
        if text in known:
            return Precision.parse(text)
        runs = ", ".join(self.precisions) + (" (N and M from 2 to 8)" if "N" in "".join(self.precisions) else "")
        raise InputError(f"{key}={text} does not run on target={self.name}, which runs {runs}. {suggest(text, known)}")
