"""Seeded random networks: a convolutional trunk, then a pooled or an attention head."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def random_model(seed):
    """Return a float32 model with a dynamic batch axis, and a function from a sample count to a feed for it.

    Samples do not affect each other. Successive feeds differ, and their order is fixed by `seed`.
    """
    net = _Network(np.random.default_rng(seed))
    shape = (net.choose([1, 3, 4]), net.choose([8, 11, 12]), net.choose([8, 9, 12]))
    net.shapes["input"] = shape
    x = net.activation(net.conv("input", net.choose([4, 8])))
    blocks = [net.plain, net.residual, net.branches, net.pool, net.gate, net.shuffle, net.upsample]
    for _ in range(net.choose([2, 3, 4])):
        x = net.choose(blocks)(x)
    outputs = [net.choose([net.pooled_head, net.flat_head, net.attention_head])(x)]
    if net.choose([True, False, False]):
        outputs.append(net.conv(x, 2))
    graph = helper.make_graph(net.nodes, f"random_{seed}", [net.port("input")], [*map(net.port, outputs)], net.weights)
    opsets = [helper.make_opsetid("", net.choose([17, 18, 21]))]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    onnx.checker.check_model(model, full_check=True)
    samples = np.random.default_rng([seed, 1])
    return model, lambda count: {"input": samples.standard_normal((count, *shape), np.float32)}


class _Network:
    """Each method adds nodes and returns a value's name. Shapes leave out the batch axis."""

    def __init__(self, rng):
        self.rng, self.nodes, self.weights, self.shapes = rng, [], [], {}

    def choose(self, options):
        return options[self.rng.integers(len(options))]

    def port(self, name):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", *self.shapes[name]])

    def constant(self, values, dtype=np.float32):
        self.weights.append(numpy_helper.from_array(np.asarray(values, dtype), f"constant_{len(self.weights)}"))
        return self.weights[-1].name

    def normal(self, shape, deviation, mean=0.0):
        return self.constant(self.rng.normal(mean, deviation, shape))

    def node(self, op_type, *inputs, shape=None, **attributes):
        name = f"{op_type}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [f"{name}_output"], name, **attributes))
        self.shapes[f"{name}_output"] = self.shapes[inputs[0]] if shape is None else shape
        return f"{name}_output"

    def reshape(self, x, shape):
        if self.choose([True, False]):
            return self.node("Reshape", x, self.constant([0, *shape], np.int64), shape=shape)
        batch = self.node("Gather", self.node("Shape", x), self.constant([0], np.int64))
        return self.node("Reshape", x, self.node("Concat", batch, self.constant(shape, np.int64), axis=0), shape=shape)

    def conv(self, x, channels, stride=1):
        before, *sizes = self.shapes[x]
        width = self.choose([1, 3]) if min(sizes) > 1 else 1
        group = self.choose([1, 1, *(count for count in (2, before) if before % count == channels % count == 0)])
        weight = self.normal((channels, before // group, width, width), (before // group * width**2) ** -0.5)
        bias = [self.normal(channels, 0.1)] if self.choose([True, True, False]) else []
        shape = (channels, *((size - 1) // stride + 1 for size in sizes))
        pads = [width // 2] * 4
        return self.node("Conv", x, weight, *bias, shape=shape, group=group, pads=pads, strides=[stride] * 2)

    def dense(self, x, features):
        *leading, before = self.shapes[x]
        bias, shape = self.normal(features, 0.1), (*leading, features)
        if leading or self.choose([True, False]):
            return self.node(
                "Add", self.node("MatMul", x, self.normal((before, features), before**-0.5), shape=shape), bias
            )
        transposed = self.choose([0, 1])
        weight = self.normal((features, before) if transposed else (before, features), before**-0.5)
        return self.node("Gemm", x, weight, bias, shape=shape, transB=transposed)

    def activation(self, x):
        kind = self.choose(["Relu", "Relu", "LeakyRelu", "Tanh", "HardSwish", "Clip", "SiLU"])
        if kind == "Clip":
            return self.node("Clip", x, self.constant(0), self.constant(6))
        return self.node("Mul", x, self.node("Sigmoid", x)) if kind == "SiLU" else self.node(kind, x)

    def norm(self, x):
        channels, *sizes = self.shapes[x]
        affine = self.normal(channels, 0.1, mean=1), self.normal(channels, 0.1)
        if min(sizes) >= 4 and self.choose([True, False, False]):
            return self.node("InstanceNormalization", x, *affine, epsilon=1e-2)
        statistics = self.normal(channels, 0.1), self.constant(self.rng.uniform(0.5, 1.5, channels))
        return self.node("BatchNormalization", x, *affine, *statistics)

    def plain(self, x):
        return self.activation(self.norm(self.conv(x, self.choose([4, 8]), stride=self.choose([1, 2]))))

    def residual(self, x):
        inner = self.activation(self.conv(x, 8))
        return self.activation(self.node("Add", self.norm(self.conv(inner, self.shapes[x][0])), x))

    def branches(self, x):
        pooled = self.node(self.choose(["MaxPool", "AveragePool"]), x, kernel_shape=[3, 3], pads=[1] * 4)
        parts = [self.activation(self.conv(x, 4)), self.conv(x, 2), self.choose([x, pooled])]
        if pooled not in parts:
            parts.append(self.conv(pooled, 2))
        shape = (sum(self.shapes[part][0] for part in parts), *self.shapes[x][1:])
        return self.node("Concat", *parts, shape=shape, axis=1)

    def pool(self, x):
        channels, *sizes = self.shapes[x]
        if min(sizes) < 4:
            return x
        shape = (channels, *(size // 2 for size in sizes))
        return self.node(self.choose(["MaxPool", "AveragePool"]), x, shape=shape, kernel_shape=[2, 2], strides=[2, 2])

    def gate(self, x):
        channels = self.shapes[x][0]
        squeezed = self.node("GlobalAveragePool", x, shape=(channels, 1, 1))
        return self.node("Mul", x, self.node(self.choose(["Sigmoid", "HardSigmoid"]), self.conv(squeezed, channels)))

    def shuffle(self, x):
        channels, *sizes = self.shapes[x]
        groups = self.reshape(x, (2, channels // 2, *sizes))
        swapped = self.node("Transpose", groups, shape=(channels // 2, 2, *sizes), perm=[0, 2, 1, 3, 4])
        return self.reshape(swapped, (channels, *sizes))

    def upsample(self, x):
        channels, *sizes = self.shapes[x]
        if max(sizes) > 12:
            return x
        shape, mode = (channels, *(2 * size for size in sizes)), self.choose(["nearest", "linear", "learned"])
        if mode == "learned":
            weight = self.normal((channels, channels, 2, 2), channels**-0.5)
            return self.node("ConvTranspose", x, weight, self.normal(channels, 0.1), shape=shape, strides=[2, 2])
        return self.node("Resize", x, "", self.constant([1, 1, 2, 2]), shape=shape, mode=mode)

    def pooled_head(self, x):
        channels = self.shapes[x][0]
        pooled = self.node("GlobalAveragePool", x, shape=(channels, 1, 1))
        return self.dense(self.node("Flatten", pooled, shape=(channels,)), 5)

    def flat_head(self, x):
        hidden = self.activation(self.dense(self.reshape(x, (int(np.prod(self.shapes[x])),)), 16))
        return self.dense(hidden, 5)

    def attention_head(self, x):
        channels, height, width = self.shapes[x]
        count = height * width
        tokens = self.node("Transpose", self.reshape(x, (channels, count)), shape=(count, channels), perm=[0, 2, 1])
        affine = self.normal(channels, 0.1, mean=1), self.normal(channels, 0.1)
        normed = self.node("LayerNormalization", tokens, *affine, epsilon=1e-2)
        query, key, value = (self.dense(normed, channels) for _ in range(3))
        key = self.node("Transpose", key, shape=(channels, count), perm=[0, 2, 1])
        scores = self.node("Mul", self.node("MatMul", query, key, shape=(count, count)), self.constant(channels**-0.5))
        mixed = self.node("MatMul", self.node("Softmax", scores), value, shape=(count, channels))
        return self.dense(self.node("Add", mixed, tokens), 5)
