"""The interface of a runtime backend."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir
import onnxruntime as ort

from quantmill.backends.kernel_costs import AnyProcessor, Processor
from quantmill.backends.qdq.writer import Writer
from quantmill.data import Samples
from quantmill.findings import Findings
from quantmill.graph import PreparedModel
from quantmill.graph.analysis.operands import weight_indices
from quantmill.ort_session import Runner, open_runner
from quantmill.quantization import OperationQuantizationConfig, Plan
from quantmill.settings.target import BACKENDS, Rule, Target


class Kernel(NamedTuple):
    """One call of one kernel."""

    name: str  # That of the ONNX node, where the runtime keeps it.
    op_type: str
    is_integer: bool
    multiply_adds: int  # May be 0 for a float kernel.
    seconds: float = 0.0


@BACKENDS.register("other")
class Backend:
    """Exports, checks, runs and profiles models for one runtime. Override only what differs.

    The defaults are `runtime: other`: a plain QDQ file, for which ONNX Runtime stands in.
    """

    files: tuple[str, ...] = ()  # All that `write_files` may write, each as "folder/name".
    writer: type[Writer] = Writer
    unavailable = "The target's runtime did not run, as it is not installed"  # Reported where `version` is None.
    timed_on_cpu = True  # False for an accelerator, whose latency is always wall time.
    is_emulated = False  # Its results are the hardware's, but its time says nothing.
    plans_for_cpu = False  # Whether layers too small to gain from a CPU's integer kernels stay in float.
    uses_cuda = False  # It runs on torch's current GPU, whose lock a stage then holds.
    quantizes_each_input = False  # Every layer converts a float input itself, so an op before it breaks no fusion.
    has_dynamic_scales = False
    runs_chat_models = False  # They need MatMulNBits and GatherBlockQuantized.
    samples: Samples | None = None  # Those that the file is about to run on, where the caller knows them.

    def __init__(self, target: Target) -> None:
        self.target = target

    def require_runnable(self, model: PreparedModel, feed: Mapping[str, Any]) -> None:
        """Raise `InputError`, before the work, if the runtime cannot take the float model. `feed` is one batch."""

    def fitted_rule(self, node: ir.Node, rule: Rule) -> Rule | str:
        """Return the target's rule as the kernel for this node needs it, or why there is no such kernel."""
        return rule

    def fitted_plan(self, plan: Plan) -> Plan:
        """Return the plan that is exported and verified, if the kernels want its scales rounded. It is idempotent."""
        return plan

    def write_files(self, plan: Plan, folder: Path, opset: int | None) -> None:
        """Write `files` into `folder`, which holds `model.onnx` already. `opset` is `export.opset`."""

    def check(self, model: ir.Model) -> Iterable[tuple[ir.Node, str]]:
        """Yield each exported node that the runtime rejects, with a phrase such as "has 4-bit weights"."""
        return ()

    def version(self) -> str | None:
        """Name the runtime and its version. With None it cannot run here: ONNX Runtime scores, and nothing is timed."""
        return type(self).__name__ if self._overrides("open") else f"ONNX Runtime {ort.__version__}"

    def open(self, model: Path, threads: int) -> Runner:
        """Load a float or quantized ONNX file, as a function from named arrays to named arrays. 0 threads: any."""
        return open_runner(model, threads)

    def profile(self, model: Path, feed: Mapping[str, Any], threads: int, rounds: int) -> list[Kernel]:
        """Return the kernels of one run on `feed`, timed over `rounds` runs."""
        return []

    def count_kernels(self, model: Path, feed: Mapping[str, Any]) -> tuple[list[Kernel], int] | None:
        """Return the kernels of one run, and how many layers the runtime's graph has in integers. None: unknown."""
        kernels = self.profile(model, feed, 0, 1) if self.can_profile() else []
        return (kernels, sum(kernel.is_integer for kernel in kernels)) if kernels else None

    def placement(self, plan: Plan, model: Path, feed: Mapping[str, Any]) -> Findings:
        """Report the ops of the exported file that the runtime does not take onto its accelerator."""
        return Findings()

    @staticmethod
    def expects_integer_kernel(operation: OperationQuantizationConfig) -> bool:
        in_blocks = any(config.policy.block_size for config in operation.inputs)
        return bool(weight_indices(operation.node)) and (operation.reads_integers or in_blocks)

    def processors(self) -> list[Processor]:
        """Return the cost models of the processors that the file is for, which decide the float fallback."""
        return [AnyProcessor()]

    def quantizes_block_inputs(self, on_this_processor: bool) -> bool:
        """Whether the kernels for block-wise weights quantize their float input to 8 bits."""
        return False

    def saturation_remedy(self) -> str | None:
        """Return the setting that helps, if the runtime's 8-bit kernels saturate on x86 without VNNI."""
        return None

    def is_served_here(self) -> bool:
        """Whether this machine runs the file as it will be served."""
        return self.has_own_runtime()

    def has_own_runtime(self) -> bool:
        """Whether `open` is the backend's own, and works here."""
        return self._overrides("open") and self.version() is not None

    def can_time(self) -> bool:
        return not self.is_emulated and self.version() is not None

    def can_profile(self) -> bool:
        return self._overrides("profile") and self.is_served_here()

    def _overrides(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Backend, method)
