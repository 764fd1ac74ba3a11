"""Seeded one-node models that mix attributes, which ONNX's own cases mostly vary one at a time."""

import numpy as np

from tests.ops.running import one_node

VARIANTS = {}


def variant(function):
    VARIANTS[function.__name__] = lambda seed: function(Draw(seed))
    return function


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def one(self, *options):
        return options[self.rng.integers(len(options))]

    def ints(self, low, high, count=None):
        """Both ends are included."""
        return self.rng.integers(low, high + 1, count).tolist()

    def floats(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def maybe(self, value):
        return self.one(None, value)

    def window(self, rank):
        kernel = self.ints(1, 4, rank)
        attributes = {"kernel_shape": kernel, "strides": self.ints(1, 3, rank)}
        auto_pad = self.one("NOTSET", "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
        if auto_pad != "NOTSET":
            return attributes | {"auto_pad": auto_pad}
        before = [self.ints(0, width - 1) for width in kernel]
        after = self.one(before, [self.ints(0, width - 1) for width in kernel])
        return attributes | {"pads": before + after, "dilations": self.ints(1, self.one(1, 2), rank)}


@variant
def conv(draw):
    rank, group = draw.ints(1, 3), draw.one(1, 2)
    window = draw.window(rank)
    x, weight = draw.floats(2, 4, *draw.ints(7, 9, rank)), draw.floats(6, 4 // group, *window["kernel_shape"])
    return one_node("Conv", [x, weight, draw.maybe(draw.floats(6))], group=group, **window)


@variant
def conv_transpose(draw):
    rank, group = draw.ints(1, 3), draw.one(1, 2)
    window, sizes = draw.window(rank), draw.ints(4, 6, rank)
    window["output_padding"] = draw.maybe([draw.ints(0, stride - 1) for stride in window["strides"]])
    if "pads" in window and draw.one(True, False, False):
        axes = zip(sizes, window["strides"], window["kernel_shape"], strict=True)
        window["output_shape"] = [(size - 1) * stride + width - draw.ints(0, 3) for size, stride, width in axes]
    inputs = [draw.floats(2, 4, *sizes), draw.floats(4, 3, *window["kernel_shape"]), draw.maybe(draw.floats(3 * group))]
    return one_node("ConvTranspose", inputs, group=group, **window)


def _pool(draw, op_type, **attributes):
    rank = draw.ints(1, 3)
    window = draw.window(rank)
    if "SAME" in window.get("auto_pad", ""):
        window["strides"] = np.minimum(window["strides"], window["kernel_shape"]).tolist()
    ceil_mode = draw.one(0, 1) if "pads" in window else 0
    return one_node(op_type, [draw.floats(2, 3, *draw.ints(7, 9, rank))], ceil_mode=ceil_mode, **window, **attributes)


@variant
def max_pool(draw):
    return _pool(draw, "MaxPool", outputs=draw.one(1, 2), storage_order=draw.one(0, 1))


@variant
def average_pool(draw):
    return _pool(draw, "AveragePool", count_include_pad=draw.one(0, 1))


@variant
def lp_pool(draw):
    return _pool(draw, "LpPool", p=draw.ints(1, 3))


@variant
def resize(draw):
    mode = draw.one("nearest", "linear", "cubic")
    transformation = draw.one(
        "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_crop_and_resize"
    )
    roi = np.float32([0, 0, 0.13, -0.21, 1, 1, 0.87, 1.17]) if transformation == "tf_crop_and_resize" else None
    scales = np.float32([1, 1, *(draw.one(0.4, 0.5, 0.75, 1.5, 2, 2, 2.3, 3) for _ in range(2))])
    target = draw.one([scales], [None, np.array([2, 3, draw.ints(1, 20), draw.ints(10, 20)])])
    return one_node(
        "Resize",
        [draw.floats(2, 3, *draw.ints(5, 9, 2)), roi, *target],
        mode=mode,
        coordinate_transformation_mode=transformation,
        nearest_mode=draw.one("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
        antialias=draw.one(0, 0, 1) if mode != "nearest" and "half_pixel" in transformation else 0,
        cubic_coeff_a=draw.one(-0.75, -0.5) if mode == "cubic" else None,
        exclude_outside=draw.one(0, 1) if mode == "cubic" else 0,
        extrapolation_value=draw.one(0.0, 3.0),
    )


@variant
def grid_sample(draw):
    return one_node(
        "GridSample",
        [draw.floats(2, 3, 5, 6), draw.floats(2, 4, 3, 2)],
        mode=draw.one("linear", "nearest", "cubic"),
        padding_mode=draw.one("zeros", "border", "reflection"),
        align_corners=draw.one(0, 1),
    )


@variant
def roi_align(draw):
    count = draw.one(1, 5, 70)
    starts = 8 + 8 * draw.floats(count, 2)
    regions = np.hstack([starts, starts + 10 * np.abs(draw.floats(count, 2))])
    opset = draw.one(13, 21)
    return one_node(
        "RoiAlign",
        [draw.floats(2, 3, 9, 11), regions, np.array(draw.ints(0, 1, count))],
        opset=opset,
        coordinate_transformation_mode=draw.one(None, "half_pixel", "output_half_pixel") if opset > 13 else None,
        mode=draw.one("avg", "max"),
        output_height=draw.ints(1, 3),
        output_width=draw.ints(1, 3),
        sampling_ratio=draw.ints(0, 2),
        spatial_scale=draw.one(1.0, 0.5),
    )


@variant
def deform_conv(draw):
    group, offset_group, stride = draw.one(1, 2), draw.one(1, 2), draw.one(1, 2)
    sizes = (5 - 1) // stride + 1, (6 - 1) // stride + 1
    offsets, modulation = draw.floats(2, offset_group * 12, *sizes), draw.floats(2, offset_group * 6, *sizes)
    inputs = [
        draw.floats(2, 4, 5, 6),
        draw.floats(6, 4 // group, 3, 2),
        offsets,
        draw.floats(6),
        draw.maybe(modulation),
    ]
    geometry = {"pads": [1, 2, 1, 0], "dilations": [1, 2], "strides": [stride] * 2}
    return one_node("DeformConv", inputs, group=group, offset_group=offset_group, **geometry)


def _recurrent(draw, op_type, gates, activations, states=1, extra=lambda sides: [], **attributes):
    direction = draw.one("forward", "reverse", "bidirectional")
    sides = 2 if direction == "bidirectional" else 1
    weights = [0.5 * draw.floats(sides, gates * 4, width) for width in (2, 4)]
    optional = [draw.floats(sides, gates * 8), np.int32(draw.ints(0, 5, 3))]
    optional += [draw.floats(sides, 3, 4) for _ in range(states)] + extra(sides)
    if draw.one(True, False):
        attributes["activations"] = activations * sides
        if "HardSigmoid" in activations:
            attributes |= {"activation_alpha": [0.2, 0.3][:sides], "activation_beta": [0.5, 0.4][:sides]}
    inputs = [draw.floats(5, 3, 2), *weights, *map(draw.maybe, optional)]
    attributes |= {"direction": direction, "hidden_size": 4, "clip": draw.maybe(0.7)}
    return one_node(op_type, inputs, outputs=1 + states, **attributes)


@variant
def rnn(draw):
    return _recurrent(draw, "RNN", 1, ["Relu"])


@variant
def gru(draw):
    return _recurrent(draw, "GRU", 3, ["HardSigmoid", "Softsign"], linear_before_reset=draw.one(0, 1))


@variant
def lstm(draw):
    activations = ["HardSigmoid", "Relu", "Tanh"]
    return _recurrent(draw, "LSTM", 4, activations, 2, lambda n: [draw.floats(n, 12)], input_forget=draw.one(0, 1))


@variant
def slicing(draw):
    starts, ends = ([draw.one(draw.ints(-8, 8), draw.ints(-3, 3), 2**63 - 1, -(2**63)) for _ in "ab"] for _ in "ab")
    steps = [draw.one(1, 1, 2, -1, -2, 9, -9) for _ in "ab"]
    return one_node("Slice", [draw.floats(5, 2, 6), starts, ends, draw.one([0, 2], [-1, 0]), draw.maybe(steps)])


@variant
def pad(draw):
    mode = draw.one("constant", "reflect", "edge", "wrap")
    x = draw.one(draw.floats(6, 7), np.array(draw.ints(-9, 9, (6, 7))))
    return one_node("Pad", [x, draw.ints(-1, 3, 4), draw.maybe(x.dtype.type(3))], mode=mode)


@variant
def reduction(draw):
    op_type = "Reduce" + draw.one("L1", "L2", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
    x = (
        draw.floats(2, 3, 4)
        if "Log" in op_type
        else draw.one(draw.floats(2, 3, 4), np.int32(draw.ints(-2, 2, (2, 3, 4))))
    )
    axes, keepdims = draw.one(None, [1], [-1, 0]), draw.one(0, 1)
    if op_type != "ReduceSum" and draw.one(True, False):
        return one_node(op_type, [x], opset=13, axes=axes, keepdims=keepdims)
    return one_node(op_type, [x, axes], keepdims=keepdims, noop_with_empty_axes=draw.one(0, 1))


@variant
def top_k_with_ties(draw):
    x = np.float32(draw.ints(0, 2, (4, 40)))
    return one_node("TopK", [x, [draw.ints(1, 4)]], outputs=2, axis=draw.one(0, -1), largest=draw.one(0, 1))


@variant
def gather(draw):
    indices = np.array(draw.ints(-3, 2, draw.one((), (2,), (2, 3))), draw.one(np.int32, np.int64))
    return one_node("Gather", [draw.floats(3, 4, 5), indices], axis=draw.ints(-3, 2))


@variant
def stft(draw):
    width = draw.one(8, 10)
    window, length = draw.one((draw.floats(width), None), (None, width), (draw.floats(width), width))
    signal = draw.floats(2, 40, *draw.one((), (1,)))
    return one_node("STFT", [signal, draw.ints(1, 5), window, length], onesided=draw.one(0, 1))


@variant
def attention(draw):
    kv_heads, past = draw.one(1, 2, 4), draw.one(0, 2)
    inputs = [draw.floats(2, 4, 3, 8), draw.floats(2, kv_heads, 5, 8), draw.floats(2, kv_heads, 5, 6)]
    mask = draw.floats(*draw.one((), (2, 1), (2, 4)), 3, 5 + past)
    inputs.append(draw.one(None, mask, mask > -0.5))
    inputs += [draw.floats(2, kv_heads, past, width) for width in (8, 6) if past]
    attributes = {"is_causal": draw.one(0, 1), "softcap": draw.maybe(2.0), "scale": draw.maybe(0.2)}
    return one_node("Attention", inputs, opset=23, outputs=3 if past else 1, **attributes)


@variant
def normalization(draw):
    x, vectors = draw.floats(2, 6, *draw.ints(2, 4, draw.ints(1, 3))), np.abs(draw.floats(4, 6))
    return draw.one(
        one_node("BatchNormalization", [x, *vectors], opset=draw.one(13, 21)),
        one_node("InstanceNormalization", [x, *vectors[:2]], epsilon=0.1),
        one_node("LayerNormalization", [x, draw.floats(*x.shape[1:])], axis=1),
        one_node("LayerNormalization", [x, *draw.floats(2, x.shape[-1])], axis=-2),
        one_node("LpNormalization", [x * (x > 0)], p=draw.one(1, 2)),
    )
