"""ncnn's .param and .bin files, and the int8 form of their layers."""

import math
import struct
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

_MAGIC = "7767517"
_TAG_BYTES = 4  # A tag before a weight says how it is stored. 0 is float32.
_INT8_TAG = struct.pack("<I", 0x000D4B38)
_INT8_TERM = 8  # The key of `int8_scale_term`.
_REQUANTIZES = 100  # Added to that, the layer writes int8.
_CONVOLUTIONS = ("Convolution", "ConvolutionDepthWise")


class Int8(NamedTuple):
    """A layer's encodings. Scales are ONNX's, so ncnn's are their reciprocals."""

    node: str
    input_scale: float
    weight_scales: np.ndarray  # One for each output channel.


@dataclass(eq=False)
class Layer:
    kind: str
    name: str
    bottoms: list[str]
    tops: list[str]
    parameters: dict[int, str]
    data: bytes = b""
    int8: Int8 | None = None

    def number(self, key: int, default: int = 0) -> int:
        return int(self.parameters.get(key, default))

    @property
    def weight_count(self) -> int:
        """Of a layer that has an int8 form, and 0 of any other."""
        if self.kind == "InnerProduct":
            return self.number(2)
        return self.number(6) if self.kind in _CONVOLUTIONS and not self.number(19) else 0

    @property
    def float_weights(self) -> bytes:
        return self.data[_TAG_BYTES : _TAG_BYTES + 4 * self.weight_count]

    def line(self) -> str:
        words = [*self.bottoms, *self.tops, *(f"{key}={value}" for key, value in self.parameters.items())]
        return " ".join([f"{self.kind:24} {self.name:24} {len(self.bottoms)} {len(self.tops)}", *words])


def read_layers(param: Path) -> list[Layer]:
    layers = []
    for line in param.read_text(encoding="utf-8").splitlines()[2:]:
        kind, name, bottoms, tops, *words = line.split()
        inputs, blobs = int(bottoms), int(bottoms) + int(tops)
        pairs = (word.split("=", 1) for word in words[blobs:])
        parameters = {int(key): value for key, value in pairs if key.lstrip("-").isdigit()}
        layers.append(Layer(kind, name, words[:inputs], words[inputs:blobs], parameters))
    return layers


def read_weights(layers: list[Layer], weights: Path) -> None:
    """Give each layer its part of a float32 .bin. Raises ValueError if the parts do not add up to the file."""
    content, start = weights.read_bytes(), 0
    for layer in layers:
        end = start + 4 * _stored_words(layer)
        layer.data, start = content[start:end], end
    if start != len(content):
        raise ValueError(f"its layers account for {start} of the {len(content)} bytes of weights")


def write_layers(layers: list[Layer], param: Path, weights: Path) -> None:
    counts = f"{len(layers)} {sum(len(layer.tops) for layer in layers)}"
    param.write_text("\n".join([_MAGIC, counts, *(layer.line() for layer in layers)]) + "\n", encoding="utf-8")
    weights.write_bytes(b"".join(layer.data for layer in layers))


def as_inner_product(layer: Layer) -> None:
    """Rewrite a Gemm that is a dense layer. An int8 Gemm has one weight scale, and no static scale for its input."""
    is_dense = [layer.number(key) for key in (2, 3, 4, 5)] == [0, 1, 0, 1] if layer.kind == "Gemm" else False
    if not is_dense or len(layer.bottoms) > 1 or not layer.parameters.keys() <= set(range(2, 11)):
        return
    has_bias = bool(layer.number(6)) and layer.number(10) != -1
    if not has_bias or layer.number(10) == 4:  # One number for each column.
        count = layer.number(8) * layer.number(9)
        end = _TAG_BYTES + 4 * count
        layer.kind, layer.data = "InnerProduct", layer.data[:end] + layer.data[end + _TAG_BYTES :]
        layer.parameters = {0: layer.parameters[8], 1: str(int(has_bias)), 2: str(count)}


def store_in_int8(layers: list[Layer]) -> None:
    """Convert the layers that have encodings. One that only feeds an int8 convolution writes int8 itself."""
    consumers = defaultdict(list)
    for layer in layers:
        for blob in layer.bottoms:
            consumers[blob].append(layer)
    for layer in layers:
        if layer.int8 is None:
            continue
        weights = np.frombuffer(layer.float_weights, "<f4").reshape(layer.number(0), -1)
        quantized = np.rint(weights / layer.int8.weight_scales[:, None]).astype(np.int8).tobytes()
        bias, scales = layer.data[_TAG_BYTES + weights.nbytes :], [*_weight_scales(layer), 1 / layer.int8.input_scale]
        term, after = 1 if layer.kind == "ConvolutionDepthWise" else 2, consumers[layer.tops[0]]
        if len(after) == 1 and after[0].int8 is not None and {layer.kind, after[0].kind} <= set(_CONVOLUTIONS):
            term, scales = term + _REQUANTIZES, [*scales, 1 / after[0].int8.input_scale]
        layer.parameters[_INT8_TERM] = str(term)
        layer.data = _INT8_TAG + quantized + bytes(-len(quantized) % 4) + bias + np.array(scales, "<f4").tobytes()


def calibration_table(layers: list[Layer]) -> str:
    """In the layout that ncnn2table writes and ncnn2int8 reads."""
    weights = [[f"{layer.name}_param_0", *_weight_scales(layer)] for layer in layers if layer.int8]
    inputs = [[layer.name, 1 / layer.int8.input_scale] for layer in layers if layer.int8]
    return "".join(f"{name} {' '.join(f'{scale:.9g}' for scale in scales)}\n" for name, *scales in weights + inputs)


def _weight_scales(layer: Layer) -> list[float]:
    """A grouped convolution has one for each group."""
    assert layer.int8 is not None
    step = layer.number(0) // layer.number(7, 1) if layer.kind == "ConvolutionDepthWise" else 1
    return [1 / float(scale) for scale in layer.int8.weight_scales[::step]]


def _stored_words(layer: Layer) -> int:
    """Count the four-byte words that a float32 layer reads from the .bin, tags included."""
    number = layer.number
    if layer.kind.startswith(("Convolution", "Deconvolution", "DeformableConv")):
        is_fed = number(28 if layer.kind.startswith("Deconvolution") else 19)
        return 0 if is_fed else 1 + number(6) + number(5) * number(0)
    return _WORDS[layer.kind](number) if layer.kind in _WORDS else 0


def _gemm_words(number: Callable[..., int]) -> int:
    rows, columns, depth = number(7), number(8), number(9)
    addend = [1, rows, rows, rows * columns, columns][number(10)]
    parts = [(number(4), rows * depth), (number(5), columns * depth), (number(6) and number(10) != -1, addend)]
    return sum(1 + size for is_stored, size in parts if is_stored)


def _recurrent_words(number: Callable[..., int], gates: int, biases: int) -> int:
    outputs, hidden, directions = number(0), number(3, number(0)), 2 if number(2) == 2 else 1
    projection = 1 + directions * hidden * outputs if hidden != outputs else 0
    return 3 + number(1) + directions * hidden * (biases + gates * outputs) + projection


def _attention_words(number: Callable[..., int]) -> int:
    width, query = number(0), number(2)
    return 4 + 2 * query + width * (number(3, width) + number(4, width) + 3) + query // width


_WORDS: dict[str, Callable[[Callable[..., int]], int]] = {
    "BatchNorm": lambda number: 4 * number(0),
    "Bias": lambda number: number(0),
    "Embed": lambda number: 1 + number(3) + number(2) * number(0),
    "Gemm": _gemm_words,
    "GroupNorm": lambda number: 2 * number(1) * number(3, 1),
    "GRU": lambda number: _recurrent_words(number, 3, 4),
    "InnerProduct": lambda number: 1 + number(2) + number(1) * number(0),
    "InstanceNorm": lambda number: 2 * number(0) * number(2, 1),
    "LayerNorm": lambda number: 2 * number(0) * number(2, 1),
    "LSTM": lambda number: _recurrent_words(number, 4, 4),
    "MemoryData": lambda number: math.prod(number(key) or 1 for key in (0, 1, 11, 2)) + (number(21, 1) == 0),
    "MultiHeadAttention": _attention_words,
    "Normalize": lambda number: number(3),
    "Padding": lambda number: number(6),
    "PReLU": lambda number: number(0),
    "RMSNorm": lambda number: number(0) * number(2, 1),
    "RNN": lambda number: _recurrent_words(number, 1, 1),
    "Scale": lambda number: max(number(0), 0) * (1 + number(1)),
}
