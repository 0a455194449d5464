"""Seeded networks of the blocks that quantizing has to place its layers in, with channels of unlike sizes."""

import numpy as np
import onnx

from tests.support.graphs import make_model

_ACTIVATIONS = ("Relu({})", "Clip({}, zero, six)", "HardSwish({})", "LeakyRelu({})", "Identity({})", "Tanh({})")


class RandomNetwork:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.rank = int(self.random.choice([1, 2, 2, 2]))
        self.shape = (3, *[12] * self.rank)
        self.lines = []
        self.shares_weights = False
        self.weights = {"zero": 0.0, "six": 6.0}
        value = self.conv(("x", 3), 16)
        blocks = (self.plain, self.separable, self.residual, self.concat, self.pooled, self.excited, self.shared)
        for number in self.random.choice(len(blocks), 4):
            value = blocks[number](value)
        pooled = self.line(f"Flatten({self.line(f'GlobalAveragePool({value[0]})')})")
        self.lines.append(f"y = Gemm<transB=1>({pooled}, {self.weight(10, value[1])})")
        image = self.conv(value, 4, activates=False)[0]
        signature = f"(float[N,{','.join(map(str, self.shape))}] x) => (y, {image})"
        self.model = onnx.shape_inference.infer_shapes(make_model(signature, "\n".join(self.lines), **self.weights))

    def inputs(self, count):
        return np.float32(self.random.standard_normal((count, *self.shape)))

    def line(self, text):
        self.lines.append(f"t{len(self.lines)} = {text}")
        return f"t{len(self.lines) - 1}"

    def weight(self, *shape):
        sizes = np.exp(self.random.normal(0, 0.6, (shape[0], *[1] * (len(shape) - 1))))
        values = self.random.standard_normal(shape) * sizes / np.sqrt(np.prod(shape[1:]))
        self.weights[name := f"w{len(self.weights)}"] = np.float32(values)
        return name

    def conv(self, value, channels, size=None, groups=1, activates=True, weights=None):
        size = size or int(self.random.choice([1, 3]))
        gap = int(self.random.choice([1, 1, 2]))
        weights = weights or self.weight(channels, value[1] // groups, *[size] * self.rank)
        bias = f", {self.weight(channels)}" if self.random.random() < 0.7 else ""
        window = f"pads={[size // 2 * gap] * 2 * self.rank}, dilations={[gap] * self.rank}"
        result = self.line(f"Conv<group={groups}, {window}>({value[0]}, {weights}{bias})")
        return self.activated(result) if activates else result, channels

    def activated(self, name):
        if self.random.random() < 0.15:
            return self.line(f"Mul({name}, {self.line(f'Sigmoid({name})')})")
        return self.line(self.random.choice(_ACTIVATIONS).format(name))

    def plain(self, value):
        return self.conv(value, 24, groups=int(self.random.choice([1, 2])))

    def separable(self, value):
        return self.conv(self.conv(value, value[1], 3, value[1]), 16, 1)

    def residual(self, value):
        branch = self.conv(self.conv(value, 16), value[1], activates=False)
        return self.activated(self.line(f"Add({branch[0]}, {value[0]})")), value[1]

    def concat(self, value):
        first = self.conv(value, 8)
        parts = [value, first, self.conv(first, 6)]
        parts = [parts[n] for n in self.random.choice(3, self.random.integers(2, 4))]
        return self.line(f"Concat<axis=1>({', '.join(name for name, _ in parts)})"), sum(count for _, count in parts)

    def pooled(self, value):
        window = f"kernel_shape={[3] * self.rank}, pads={[1] * 2 * self.rank}, strides={[2] * self.rank}"
        return self.line(f"MaxPool<{window}>({value[0]})"), value[1]

    def excited(self, value):
        squeezed = self.conv((self.line(f"GlobalAveragePool({value[0]})"), value[1]), 8, 1)
        gate = self.line(f"HardSigmoid({self.conv(squeezed, value[1], 1, activates=False)[0]})")
        return self.line(f"Mul({value[0]}, {gate})"), value[1]

    def shared(self, value):
        self.shares_weights = True
        weights = self.weight(value[1], value[1], *[1] * self.rank)
        return self.conv(self.conv(value, value[1], 1, weights=weights), value[1], 1, weights=weights)
