"""The time and memory of an end-to-end LSQ step on ResNet-18, beside float training and PyTorch's own LSQ op."""

import gc
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.op_calls import OpCalls
from benchmarks.plain_resnet import resnet18
from benchmarks.result_files import conditions, save
from benchmarks.workspace import parser_for
from quantmill import LSQDelegator, TensorQuantizationConfig, TorchExecutor
from quantmill.graph import load_model
from quantmill.pipeline.inputs import open_inputs
from quantmill.settings import Settings, TrainSettings, build, choice
from quantmill.stages.calibration import calibrate, collect_statistics, observed_tensors
from quantmill.stages.dispatch import dispatch
from quantmill.stages.training.autocast import has_bfloat16
from quantmill.stages.training.whole_model import WholeModel

Step = Callable[[], object]

_OURS, _FLOAT, _PEER = "quantmill, LSQ", "Float, BatchNorm folded", "PyTorch's learnable fake-quantize"
_WARM_UP = 3  # The first step compiles kernels, the second is lowered, and the third may be a CUDA graph.


class TorchLSQ(LSQDelegator):
    """Our step, with only the fake quantization swapped for PyTorch's op, which takes float32 alone."""

    def forward(self, tensor: torch.Tensor, config: TensorQuantizationConfig) -> torch.Tensor:
        policy, (scale, offset) = config.policy, (part.reshape(-1) for part in config.encoding())
        rest = policy.qmin, policy.qmax, (tensor.numel() // len(scale) * policy.qmax) ** -0.5
        if policy.axis is None:
            return torch._fake_quantize_learnable_per_tensor_affine(tensor.float(), scale, offset, *rest)
        return torch._fake_quantize_learnable_per_channel_affine(tensor.float(), scale, offset, policy.axis, *rest)


@contextmanager
def float_step(images: np.ndarray, device: torch.device, normalized: bool) -> Iterator[Step]:
    """As tuned as ours: channels last, bfloat16 where there is hardware for it, and the fused Adam."""
    network = resnet18(normalized).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    adam = torch.optim.Adam(network.parameters(), lr=1e-5, fused=True)
    batch, labels = torch.from_numpy(images).to(device), torch.arange(len(images), device=device) % 1000

    def step() -> None:
        with torch.autocast(device.type, torch.bfloat16, enabled=has_bfloat16(device)):
            loss = torch.nn.functional.cross_entropy(network(batch.to(memory_format=torch.channels_last)), labels)
        loss.backward()
        adam.step()
        adam.zero_grad()

    yield step


def quantized_steps(images: np.ndarray, device: torch.device, folder: Path) -> Callable[..., Any]:
    given = dict(target=choice("target", "academic"), precision="w4a4", calibration=choice("calibration", "minmax"))
    settings = build(Settings, given | {"device": str(device)})
    inputs = open_inputs(settings, folder, resnet18(False).eval(), images[:7], images[:1])
    model, samples = load_model(inputs.source, inputs.probe), inputs.data.fit
    plan = dispatch(model, settings.target, settings.precision, [])
    seen = collect_statistics(model, observed_tensors(plan), samples, device)
    plan = calibrate(plan, seen, settings.calibration, samples, device)
    fit = samples.take(np.arange(len(images)) % len(samples)).with_batch_size(len(images))

    @contextmanager
    def steps(delegate: Any = None, teacher_only: bool = False, lowers: bool = True) -> Iterator[Step]:
        chosen = TrainSettings("lsq", weights=delegate, activations=delegate)
        unit = WholeModel(TorchExecutor(plan.copy(), device), fit, None, chosen, seed=0)  # type: ignore[arg-type]
        unit.has_user_code |= not lowers
        with unit.installed() as optimizer:
            targets = unit.targets(feed := unit.read(0).on(device), 0)

            def step() -> None:
                optimizer.advance(0.0, 0.1)
                unit.learn(targets)

            yield (lambda: unit.targets(feed, 0)) if teacher_only else step

    return steps


def op_calls(step: Step) -> Counter[str]:
    with OpCalls() as calls:
        step()
    return calls.counts


def peak_megabytes(start: Callable[[], Any], device: torch.device) -> float:
    """The most bytes of live tensors, from building the network through its first steps."""
    gc.collect()
    profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True)
    with profile, start() as step:
        for _ in range(_WARM_UP):
            step()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    on_device = [event for event in events if event.device_type().name.lower() == device.type]
    return max(accumulate(event.nbytes() for event in on_device if event.name() == "[memory]")) / 1e6


def median_seconds(steps: dict[str, Step], device: torch.device, rounds: int) -> dict[str, float]:
    """The contenders take turns, so that a drift of the machine's speed hits all alike."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds + _WARM_UP):
        for name, step in steps.items():
            start = time.perf_counter()
            step()
            if device.type != "cpu":
                torch.accelerator.synchronize(device)
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(seconds[_WARM_UP:]) for name, seconds in times.items()}


def main() -> None:
    parser = parser_for(__doc__, needs_zoo=False)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    device, images = options.device, torch.randn(options.batch_size, 3, 224, 224).numpy()
    with tempfile.TemporaryDirectory() as folder:
        quantized = quantized_steps(images, device, Path(folder))
        contenders = {
            _FLOAT: lambda: float_step(images, device, normalized=False),
            "Float, with BatchNorm": lambda: float_step(images, device, normalized=True),
            _OURS: quantized,
            "The same, interpreted": lambda: quantized(lowers=False),
            _PEER: lambda: quantized({"_target_": "benchmarks.training_step.TorchLSQ"}),
            "Augmentation and the teacher's pass": lambda: quantized(teacher_only=True),
        }
        with ExitStack() as stack:
            steps = {name: stack.enter_context(start()) for name, start in contenders.items()}
            seconds = median_seconds(steps, device, options.rounds)
            calls = {name: op_calls(step).total() for name, step in steps.items()}
        memory = {name: peak_megabytes(start, device) for name, start in contenders.items()}
    rows = [
        {"step": name, "ms": 1000 * seconds[name], "time_ratio": seconds[name] / seconds[_FLOAT]}
        | {"peak_mb": memory[name], "memory_ratio": memory[name] / memory[_FLOAT], "op_calls": calls[name]}
        for name in contenders
    ]
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    batches = f"Batches of {len(images)} on {where}, in {'bfloat16' if has_bfloat16(device) else 'float32'}"
    save(options.results / f"step_{device.type}.json", rows, conditions(settings=batches))


if __name__ == "__main__":
    main()
