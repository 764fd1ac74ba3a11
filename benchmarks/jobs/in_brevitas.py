"""Brevitas on a timm CNN, placed as `target=academic`: calibration, GPTQ, then LSQ until the time is up."""

import copy
import math
import time
from importlib.metadata import version
from pathlib import Path

import brevitas.nn as quantized
import timm
import torch
from brevitas.export import export_onnx_qcdq
from brevitas.graph.calibrate import calibration_mode
from brevitas.graph.gptq import gptq_mode
from brevitas.quant import Int8WeightPerChannelFloatMSE, ShiftedUint8ActPerTensorFloat
from PIL import Image
from torch import fx, nn
from torch.fx.experimental.optimization import fuse
from torchvision import transforms

from benchmarks.processes import Record

_BATCH_SIZE, _CALIBRATION_SAMPLES = 8, 64
_RATE = 1e-5


def quantize(name: str, photos: str, bits: int, seconds: float, output: str) -> Record:
    start = time.process_time()
    torch.manual_seed(0)
    teacher = fuse(timm.create_model(name, pretrained=True).eval()).to(memory_format=torch.channels_last)
    images, student = _read(Path(photos)), _with_quantizers(copy.deepcopy(teacher), bits)
    few = images[:_CALIBRATION_SAMPLES].split(_BATCH_SIZE)
    with torch.no_grad():
        with calibration_mode(student):
            for batch in few:
                student(batch)
        student(few[0])  # Sets the weights' scales.
        with gptq_mode(student, use_quant_activations=False, act_order=True) as gptq:
            for _ in range(gptq.num_layers):
                for batch in few:
                    gptq.model(batch)
                gptq.update()
    steps = _distil(student, teacher, images, until=start + seconds)
    record = {"seconds": time.process_time() - start, "steps": steps, "versions": {"brevitas": version("brevitas")}}
    axes = dict(input_names=["pixels"], output_names=["logits"], dynamic_axes={"pixels": {0: "N"}, "logits": {0: "N"}})
    options = dict(opset_version=13, dynamo=False, keep_initializers_as_inputs=False)
    export_onnx_qcdq(student.eval(), args=images[:1], export_path=output, **axes, **options)
    return record


def _read(folder: Path) -> torch.Tensor:
    normalize = transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
    files = sorted(file for file in folder.iterdir() if file.suffix != ".csv")
    images = [normalize(transforms.functional.to_tensor(Image.open(file).convert("RGB"))) for file in files]
    return torch.stack(images).contiguous(memory_format=torch.channels_last)


def _with_quantizers(model: fx.GraphModule, bits: int) -> fx.GraphModule:
    layers = [(name, layer) for name, layer in model.named_modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    for index, (name, layer) in enumerate(layers):
        width = 8 if index in (0, len(layers) - 1) else bits
        options = dict(weight_quant=Int8WeightPerChannelFloatMSE, weight_bit_width=width, weight_narrow_range=False)
        options |= dict(weight_scaling_impl_type="parameter_from_stats", input_quant=ShiftedUint8ActPerTensorFloat)
        options |= dict(input_bit_width=width, input_high_percentile_q=99.9, input_low_percentile_q=0.1)
        if isinstance(layer, nn.Linear):
            twin = quantized.QuantLinear(layer.in_features, layer.out_features, bias=True, **options)
        else:
            sizes = layer.in_channels, layer.out_channels, layer.kernel_size, layer.stride, layer.padding
            twin = quantized.QuantConv2d(*sizes, bias=True, **options)
        twin.weight, twin.bias = layer.weight, layer.bias
        model.set_submodule(name, twin.eval())
    return model


def _distil(student: nn.Module, teacher: nn.Module, images: torch.Tensor, until: float) -> int:
    """The loss is quantmill's: the relative squared error of the logits, and of each residual block's output."""
    seen: list[torch.Tensor] = []
    for model in (teacher, student):
        for name, module in model.named_modules():
            if name.endswith("act2"):
                module.register_forward_hook(lambda module, inputs, output: seen.append(output))
    scales = [tensor for name, tensor in student.named_parameters() if "scaling" in name]
    others = [tensor for name, tensor in student.named_parameters() if name.endswith(("weight", "bias"))]
    groups = [dict(params=[tensor], lr=1e-3 * float(tensor.detach().abs().median())) for tensor in scales]
    adam, begin, steps = torch.optim.Adam([*groups, dict(params=others, lr=_RATE)], fused=True), time.process_time(), 0
    rates = [group["lr"] for group in adam.param_groups]
    while (now := time.process_time()) < until:
        for group, rate in zip(adam.param_groups, rates, strict=True):
            group["lr"] = rate * (1 + math.cos(math.pi * (now - begin) / (until - begin))) / 2
        batch = images[torch.randint(len(images), (_BATCH_SIZE,))]
        batch = batch.flip(3) if steps % 2 else batch
        with torch.no_grad():
            seen.append(teacher(batch))
        seen.append(student(batch))
        half = len(seen) // 2
        errors = [(a - b).square().sum() / a.square().sum() for a, b in zip(seen[:half], seen[half:], strict=True)]
        (errors[-1] + torch.stack(errors[:-1]).mean()).backward()
        adam.step()
        adam.zero_grad()
        seen.clear()
        steps += 1
    return steps
