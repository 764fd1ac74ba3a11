"""The offline example: a small residual CNN, trained on the handwritten digits that scikit-learn ships."""

import tempfile
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch
from torch import nn
from torch.nn import functional

from quantmill.graph import open_model, save_onnx
from quantmill.progress import track

_EVAL_SAMPLES = 500
_EPOCHS = 8
_BATCH_SIZE = 64
_WIDTH = 32


def write_example(folder: Path) -> None:
    """Write `model.onnx`, unlabelled samples in `data.npz`, and labelled ones that it never saw in `eval.npz`."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images, labels = (digits.images[order, None] / 16).astype(np.float32), digits.target[order]
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        network = _trained(torch.from_numpy(images[_EVAL_SAMPLES:]), torch.from_numpy(labels[_EVAL_SAMPLES:]))
    with tempfile.TemporaryDirectory() as workspace:
        source = open_model(network, workspace=Path(workspace), example={"image": images[:2]})
        save_onnx(ir.load(source.path), folder / "model.onnx")
    np.savez(folder / "data.npz", image=images[_EVAL_SAMPLES:])
    np.savez(folder / "eval.npz", image=images[:_EVAL_SAMPLES], labels=labels[:_EVAL_SAMPLES])


def _convolution(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs))


class _Digits(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(_convolution(1, _WIDTH), nn.ReLU(), _convolution(_WIDTH, 2 * _WIDTH), nn.ReLU())
        self.block = nn.Sequential(
            _convolution(2 * _WIDTH, 2 * _WIDTH), nn.ReLU(), _convolution(2 * _WIDTH, 2 * _WIDTH)
        )
        self.head = nn.Linear(2 * _WIDTH * 4, 10)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        features = functional.max_pool2d(self.stem(image), 2)
        features = functional.relu(features + self.block(features))
        return self.head(functional.max_pool2d(features, 2).flatten(1))


def _trained(images: torch.Tensor, labels: torch.Tensor) -> nn.Module:
    network = _Digits()
    batches = [batch for _ in range(_EPOCHS) for batch in torch.randperm(len(images)).split(_BATCH_SIZE)]
    optimizer = torch.optim.Adam(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=5e-3, total_steps=len(batches))
    for batch in track(batches, "Training the example's float model", len(batches)):
        optimizer.zero_grad()
        functional.cross_entropy(network(images[batch]), labels[batch]).backward()
        optimizer.step()
        schedule.step()
    return network.eval()
