"""Seeded random networks on [batch, length, channel], with the shape arithmetic that exporters write."""

import random

import numpy as np

from tests.support.graphs import make_model

END = 2**63 - 1


class SequenceGraph:
    """Each step keeps the batch and the channels. Its inputs x and z have lengths of their own."""

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.pick, self.lines, self.weights = self.random.choice, [], {}
        self.heads, self.depth = self.pick([1, 2, 4, 6]), self.pick([2, 6, 16, 20, 64])
        self.channels = self.heads * self.depth
        steps = [self.attention] * 3 + [self.dense, self.norm, self.cut, self.join, self.positions]
        steps += [self.convolution, self.stretch, self.scan, self.rotary, self.fold, self.scores]
        values = ["x"]
        for _ in range(self.random.randint(2, 5)):
            values.append(self.pick(steps)(values[-1]))
        outputs = [name for name in dict.fromkeys(values[1:-1]) if self.chance(0.15) and name != values[-1]]
        signature = f"(float[batch,length,{self.channels}] x, float[batch,other,{self.channels}] z)"
        self.model = make_model(
            f"{signature} => ({', '.join([*outputs, values[-1]])})", "\n".join(self.lines), 21, **self.weights
        )

    def feeds(self, batch, length, other):
        return {name: self.normal(batch, size, self.channels) for name, size in (("x", length), ("z", other))}

    def chance(self, probability):
        return self.random.random() < probability

    def normal(self, *shape):
        return np.asarray(self.numbers.standard_normal(shape), np.float32)

    def add(self, op, *inputs):
        names = []
        for each in inputs:
            names.append(each if isinstance(each, str) else f"w{len(self.weights)}")
            self.weights |= {} if isinstance(each, str) else {names[-1]: each}
        self.lines.append(f"v{len(self.lines)} = {op}({', '.join(names)})")
        return f"v{len(self.lines) - 1}"

    def size(self, x, axis=1):
        return self.add("Gather", self.add("Shape", x), [axis])

    def shape(self, *sizes):
        return self.add("Concat<axis=0>", *(size if isinstance(size, str) else [size] for size in sizes))

    def count(self, x):
        return self.add("Range", 0, self.add("Squeeze", self.size(x)), 1)

    def linear(self, x, width=None):
        return self.add("MatMul", x, self.normal(self.channels, width or self.channels) / self.channels**0.5)

    def dense(self, x):
        y = self.add("Add", self.linear(x), self.normal(self.channels))
        return self.add("Add", x, self.add(self.pick(["Relu", "Tanh", "Gelu"]), y))

    def norm(self, x):
        if self.chance(0.3):
            return self.add("LayerNormalization<epsilon=0.1>", x, *self.normal(2, self.channels))
        square = self.add("Pow", x, 2.0) if self.chance(0.5) else self.add("Mul", x, x)
        root = self.add("Sqrt", self.add("Add", self.add("ReduceMean", square, [2]), 0.01))
        y = self.add("Div", x, root) if self.chance(0.5) else self.add("Mul", x, self.add("Reciprocal", root))
        return self.add("Mul", self.normal(self.channels), y)

    def cut(self, x):
        half = self.add("Div", self.size(x), [2])
        start, end, step = self.pick(
            [(1, END, 1), (0, -1, 2), (-5, END, 1), (0, 17, 1), (-1, -END, -1), (half, END, 1)]
        )
        return self.add("Slice", x, start if start is half else [start], [end], [1], [step])

    def join(self, x):
        return self.add("Concat<axis=1>", *self.pick([(x, "z"), ("z", x), (x, self.linear(x)), (x, "x", x)]))

    def positions(self, x):
        if self.chance(0.5):
            return self.add(
                "Add", x, self.add("Gather", self.normal(29, self.channels), self.add("Mod", self.count(x), 29))
            )
        share = self.add("Div", self.add("Cast<to=1>", self.count(x)), self.add("Cast<to=1>", self.size(x)))
        return self.add("Add", x, self.add("Unsqueeze", share, [1]))

    def convolution(self, x):
        taps, stride = self.pick([1, 3, 4]), self.pick([1, 1, 2])
        filters = self.normal(self.channels, self.channels, taps) / (taps * self.channels) ** 0.5
        y = self.add(f"Conv<pads=[{taps - 1},0], strides=[{stride}]>", self.add("Transpose<perm=[0,2,1]>", x), filters)
        return self.add("Transpose<perm=[0,2,1]>", y)

    def stretch(self, x):
        if self.chance(0.4):
            return self.add("Tile", x, [1, 2, 1])
        return self.add(f'Pad<mode="{self.pick(["constant", "edge"])}">', x, [0, 2, 0, 0, self.pick([0, 1]), 0])

    def fold(self, x):
        """Pads to whole windows, and works within each."""
        missing = self.add("Mod", self.add("Neg", self.size(x)), [4])
        padded = self.add("Pad", x, self.shape(0, 0, 0, 0, missing, 0))
        count = self.add("Div", self.size(padded), [4])
        windows = self.add("Reshape<allowzero=1>", padded, self.shape(self.size(x, 0), count, 4, self.channels))
        return self.add("ReduceMax<keepdims=0>", windows, [2])

    def scan(self, x):
        if self.chance(0.5):
            return self.add("Add", x, self.add("ReduceSum", self.add("Softmax<axis=1>", self.add("Neg", x)), [1]))
        return self.add("Sin", self.add("Mul", self.add("CumSum", x, 1), 0.1))

    def scores(self, x):
        products = self.add("MatMul", x, self.add("Transpose<perm=[0,2,1]>", "z"))
        return self.add("MatMul", self.add("Trilu<upper=0>", self.add("Div", products, 4.0 * self.channels)), "z")

    def rotary(self, x):
        angles = self.add("Unsqueeze", self.add("Cast<to=1>", self.count(x)), [1])
        angles, half = self.add("Mul", angles, self.normal(self.channels) / 20), self.channels // 2
        first, second = (self.add("Slice", x, [start], [end], [2]) for start, end in ((0, half), (half, END)))
        turned = self.add("Concat<axis=-1>", self.add("Neg", second), first)
        return self.add(
            "Add", self.add("Mul", x, self.add("Cos", angles)), self.add("Mul", turned, self.add("Sin", angles))
        )

    def split(self, x, heads):
        shape = self.shape(self.size(x, 0), self.size(x), heads, self.depth)
        parts = self.add("Reshape<allowzero=1>", self.linear(x, heads * self.depth), shape)
        return self.add("Transpose<perm=[0,2,1,3]>", parts)

    def repeated(self, x, source, heads):
        if heads == self.heads:
            return x
        batch, keys = self.size(source, 0), self.size(source)
        wide = self.add("Expand", self.add("Unsqueeze", x, [2]), [1, 1, self.heads // heads, 1, 1])
        return self.add("Reshape<allowzero=1>", wide, self.shape(batch, self.heads, keys, self.depth))

    def attention(self, x):
        source = self.pick([x, x, "z"])
        heads = self.pick([count for count in range(1, self.heads + 1) if self.heads % count == 0])
        q, (k, v) = self.split(x, self.heads), (self.repeated(self.split(source, heads), source, heads) for _ in "kv")
        k, side = self.add("Transpose<perm=[0,1,3,2]>", k), self.pick(["query", "both", "scores"])
        if side != "scores":
            q = self.add("Mul", q, self.depth ** (-0.25 if side == "both" else -0.5))
            k = self.add("Mul", k, self.depth**-0.25) if side == "both" else k
        scores = self.add("MatMul", q, k)
        scores = self.add("Div", scores, self.depth**0.5) if side == "scores" else scores
        mask = self.pick(["none", "added", "chosen"])
        if mask != "none":
            is_seen = self.add("LessOrEqual", self.count(source), self.add("Unsqueeze", self.count(x), [1]))
            hidden = self.pick([-np.inf, float(np.finfo(np.float32).min)])
            chosen = self.add("Where", is_seen, scores if mask == "chosen" else 0.0, hidden)
            scores = chosen if mask == "chosen" else self.add("Add", scores, chosen)
        weights = self.add("Softmax", scores)
        weights = self.add("Where", self.add("IsNaN", weights), 0.0, weights) if self.chance(0.3) else weights
        y = self.add("Transpose<perm=[0,2,1,3]>", self.add("MatMul", weights, v))
        return self.add("Add", x, self.add("Reshape<allowzero=1>", y, self.add("Shape", x)))
