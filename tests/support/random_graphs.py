"""Seeded random networks, with branches, odd sizes and awkward options."""

import contextlib
import functools
import random

import numpy as np
import onnx

from tests.support.graphs import run_onnxruntime


class RandomGraph:
    """Grows a layer at a time. ONNX Runtime says whether a layer is valid, and gives its value."""

    def __init__(self, seed, favored=None):
        """`favored` names a further kind of block, which half of the steps add."""
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.pick = self.random.choice
        shape = [self.pick(sizes) for sizes in ([1, 2, 3], [1, 3, 5, 16, 20], [4, 7, 9], [5, 8, 11])]
        self.feeds = {"x": self.normal(*shape)}
        self.values, self.nodes, self.weights = dict(self.feeds), [], {}
        steps = [self.conv] * 4 + [self.concat, self.binary, self.activation, self.batch_norm] * 2
        steps += [
            self.separable,
            self.inverted_residual,
            self.pooled_conv,
            self.pad,
            self.pool,
            self.view,
            self.deconv,
            self.resize,
            self.dense,
            self.along_axis,
        ]
        steps += [getattr(self, favored)] * len(steps) if favored else []
        for _ in range(self.random.randint(3, 9)):
            before = len(self.nodes), dict(self.values)
            try:
                self.pick(steps)(self.tensor())
            except _InvalidError:
                del self.nodes[before[0] :]
                self.values = before[1]
        if not self.nodes:
            self.activation("x")

    def normal(self, *shape):
        return np.asarray(self.numbers.standard_normal(shape), np.float32)

    def chance(self, probability):
        return self.random.random() < probability

    def pair(self, *options):
        return [self.pick(options), self.pick(options)]

    def tensor(self, fits=lambda shape: True):
        """Mostly the newest, so that graphs are deep as well as wide."""
        names = [name for name, value in self.values.items() if fits(value.shape)]
        return names[-1] if self.chance(0.65) else self.pick(names)

    def weight(self, value):
        value = np.asarray(value, np.float32 if np.asarray(value).dtype.kind == "f" else None)
        self.weights[f"w{len(self.weights)}"] = value
        return f"w{len(self.weights) - 1}"

    def _model(self, nodes, inputs, outputs):
        used = {name for node in nodes for name in node.input}
        graph = onnx.helper.make_graph(
            nodes,
            "random",
            [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name, shape in inputs.items()],
            [onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs],
            [onnx.numpy_helper.from_array(value, name) for name, value in self.weights.items() if name in used],
        )
        return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 22)], ir_version=10)

    def add(self, op, *inputs, **attributes):
        name = f"{op}{len(self.nodes)}"
        inputs = [each if isinstance(each, str) else self.weight(each) for each in inputs]
        node = onnx.helper.make_node(op, inputs, [f"{name}_out"], name, **attributes)
        feeds = {each: self.values[each] for each in inputs if each in self.values}
        value = None
        with contextlib.suppress(Exception):  # its errors share no base class
            # ONNX Runtime loads no graph whose inferred sizes clash, and Resize's can differ from the real ones.
            whole = self._model([*self.nodes, node], {"x": self.feeds["x"].shape}, node.output)
            onnx.shape_inference.infer_shapes(whole, strict_mode=True)
            shapes = {each: array.shape for each, array in feeds.items()}
            (value,) = run_onnxruntime(self._model([node], shapes, node.output), feeds).values()
        # A result that is nearly nothing, such as x - x, would have its rounding errors compared.
        if value is None or not 0 < value.size < 30_000 or not 1e-2 < np.abs(value).max() < 1e3:
            raise _InvalidError
        self.nodes.append(node)
        self.values[node.output[0]] = value
        return node.output[0]

    def model(self, dynamic_axes=()):
        read = {name for node in self.nodes for name in node.input}
        outputs = [node.output[0] for node in self.nodes if node.output[0] not in read or self.chance(0.1)]
        dynamic_axes = [axis for axis in range(4) if self.chance(0.25) or axis in dynamic_axes]
        shape = [f"size{axis}" if axis in dynamic_axes else extent for axis, extent in enumerate(self.feeds["x"].shape)]
        return self._model(self.nodes, {"x": shape}, outputs)

    def options(self):
        names = [node.name for node in self.nodes]
        passes = self.random.sample(["simplify", "fold-pad", "fold-bn", "fuse-activation", "concat-in-place"], 2)
        return {
            "enable_pass": ["merge-separable"] * self.chance(0.3),
            "disable_fusing": [name for name in names if self.chance(0.08)],
            "disable_pass": [f"{passes[0]}={self.pick(names)}"] + passes[1:] * self.chance(0.2),
        }

    def window(self, x, size):
        if self.chance(0.5):
            return {"pads": [taps // 2 for taps in size] * 2}
        options = {"strides": self.pair(1, 2, 2, 3)}
        if self.chance(0.25):
            return options | {"auto_pad": self.pick(["SAME_UPPER", "SAME_LOWER", "VALID"])}
        pads = [self.random.randrange(taps) for taps in size * 2]
        return options | {"pads": pads, "dilations": self.pair(1, 1, 1, 2)}

    def conv(self, x):
        channels = self.values[x].shape[1]
        groups = self.pick([1, 1, 1, channels, self.pick([n for n in range(1, channels + 1) if channels % n == 0])])
        outputs = groups * self.pick([1, 1, 2] if groups > 1 else [1, 3, 5, 16, 20, 37, channels, channels])
        size = self.pick([[1, 1], [3, 3], [3, 3], self.pair(1, 2, 3, 5)])
        shape = (outputs, channels // groups, *size)
        shared = [name for name, value in self.weights.items() if value.shape == shape]
        filters = shared[0] if shared else self.normal(*shape) / np.sqrt(np.prod(shape[1:]))
        bias = [self.normal(outputs)] * self.chance(0.5)
        y = self.add("Conv", x, filters, *bias, group=groups, **self.window(x, size))
        for follower in (self.batch_norm, self.binary, self.activation):
            y = follower(y) if self.chance(0.35) else y

    def separable(self, x):
        channels = self.values[x].shape[1]
        y = self.add("Conv", x, self.normal(channels, 1, 3, 3) / 3, group=channels, **self.window(x, [3, 3]))
        y = self.pick([self.activation, self.binary, self.batch_norm])(y)
        y = self.add("Conv", y, self.normal(self.pick([channels, 20]), channels, 1, 1) / np.sqrt(channels))
        self.pick([self.activation, self.binary])(y)

    def inverted_residual(self, x):
        channels, wide, size = self.values[x].shape[1], self.pick([6, 24, 35]), self.pick([[3, 3], [5, 5], [1, 3]])
        y = self.add("Conv", x, self.normal(wide, channels, 1, 1) / np.sqrt(channels), self.normal(wide))
        y = self.pick([self.activation, self.binary])(y)
        y = self.add("Conv", y, self.normal(wide, 1, *size) / 3, group=wide, **self.window(y, size))
        y = self.pick([self.activation, self.binary])(y)
        if self.chance(0.4):
            y = self.add("Mul", y, self.add("Sigmoid", self.add("GlobalAveragePool", y)))
        self.binary(self.add("Conv", y, self.normal(channels, wide, 1, 1) / np.sqrt(wide)))

    def pooled_conv(self, x):
        channels = self.values[x].shape[1]
        y = self.add("Conv", x, self.normal(20, channels, 3, 3) / np.sqrt(9 * channels), pads=[1] * 4)
        y = self.pick([self.activation, self.binary])(y)
        options = {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": int(self.chance(0.3))}
        self.pick([self.activation, self.binary])(self.add(self.pick(["MaxPool", "AveragePool"]), y, **options))

    def branches(self, x):
        """A sum of linear branches, which often cannot be merged."""
        channels, strides = self.values[x].shape[1], self.pick([[1, 1], [1, 1], [2, 2]])

        def conv():
            groups, size = self.pick([1, channels]), self.pick([[3, 3], [3, 3], [1, 1], [1, 3], [5, 5]])
            gap = 2 if self.chance(0.2) else 1
            pads = [taps // 2 * gap for taps in size] * 2
            if self.chance(0.15):  # the same shape, around another centre
                pads[1], pads[3] = 0, 2 * pads[3]
            filters = self.normal(channels, channels // groups, *size) / np.sqrt(np.prod(size) * channels / groups)
            y = self.add("Conv", x, filters, group=groups, pads=pads, strides=strides, dilations=[gap] * 2)
            return self.batch_norm(y) if self.chance(0.5) else y

        kinds = [conv, conv]
        if strides == [1, 1]:
            kinds += [lambda: x, lambda: self.batch_norm(x), lambda: self.add("Mul", self.normal(channels, 1, 1), x)]
        terms = [conv(), *(self.pick(kinds)() for _ in range(self.pick([1, 2, 3])))]
        self.random.shuffle(terms)
        if self.chance(0.3):
            return self.add("Sum", *terms)
        return functools.reduce(lambda a, b: self.add(self.pick(["Add", "Add", "Sub"]), a, b), terms)

    def mixed_conv(self, x):
        channels, parts = self.values[x].shape[1], []
        for size in self.random.choices([1, 3], k=self.pick([2, 3])):
            filters = self.normal(self.pick([1, 4, 17]), channels, size, size) / np.sqrt(channels) / size
            parts.append(self.add("Conv", x, filters, pads=[size // 2] * 4))
        y = self.add("Concat", *parts, axis=1)
        residual = self.add("Conv", x, self.normal(self.values[y].shape[1], channels, 1, 1) / np.sqrt(channels))
        for follower in (self.batch_norm, self.binary, lambda y: self.add("Add", residual, y), self.activation):
            y = follower(y) if self.chance(0.6) else y

    def shuffle(self, x):
        _, channels, height, width = self.values[x].shape
        parts = [x, *(self.activation(x) for _ in range(self.pick([1, 1, 2])))]
        split = self.add("Reshape", self.add("Concat", *parts, axis=1), [0, len(parts), channels, height, width])
        moved = self.add("Transpose", split, perm=self.pick([[0, 2, 1, 3, 4], self.random.sample(range(5), 5)]))
        y = self.add("Reshape", moved, [-1, len(parts) * channels, height, width])
        del self.values[split], self.values[moved]  # the other steps take images
        self.pick([self.conv, self.activation])(y)

    def deconv(self, x):
        channels, size = self.values[x].shape[1], self.pair(1, 2, 3, 4)
        groups, options = self.pick([1, 1, channels]), self.window(x, size)
        if "pads" in options and "strides" in options:
            options["output_padding"] = [self.random.randrange(stride) for stride in options["strides"]]
        outputs = self.pick([1, 3, 16] if groups == 1 else [1, 2])
        filters = self.normal(channels, outputs, *size) / np.sqrt(channels / groups)
        y = self.add(
            "ConvTranspose", x, filters, *[self.normal(outputs * groups)] * self.chance(0.5), group=groups, **options
        )
        if self.chance(0.4):
            self.batch_norm(y)

    def batch_norm(self, x):
        channels = self.values[x].shape[1]
        return self.add("BatchNormalization", x, *self.normal(3, channels), self.numbers.uniform(0.5, 2, channels))

    def activation(self, x):
        op = self.pick(["Relu", "Relu", "LeakyRelu", "Sigmoid", "Tanh", "HardSwish", "Clip", "Neg", "Identity"])
        y = self.add(op, x, *self.pick([[0.0, 6.0], [-1.0], ["", 0.5]]) * (op == "Clip"))
        return self.add("Mul", x, y) if op == "Sigmoid" and self.chance(0.5) else y

    def binary(self, x):
        shape = self.values[x].shape
        if self.chance(0.6):
            other = self.tensor(lambda own: all(a == b or 1 in (a, b) for a, b in zip(own, shape, strict=True)))
        else:
            other = self.normal(*[extent if self.chance(0.4) else 1 for extent in shape[self.pick([0, 1, 1, 3, 4]) :]])
        return self.add(self.pick(["Add", "Add", "Sub", "Mul", "Max"]), *self.random.sample([x, other], 2))

    def concat(self, x):
        axis, shape = self.pick([1, 1, 1, 0, 2, -1]), self.values[x].shape
        earlier = [node for node in self.nodes if node.op_type == "Concat" and self.chance(0.5)]
        parts = [x]
        if earlier:  # start as another Concat does, as DenseNet would
            parts, axis = list(earlier[-1].input), earlier[-1].attribute[0].i
            shape = self.values[parts[0]].shape
        fitting = [
            name
            for name, value in self.values.items()
            if (np.delete(value.shape, axis) == np.delete(shape, axis)).all()
        ]
        self.add("Concat", *parts, *self.random.choices(fitting, k=self.pick([0, 1, 1, 2, 3])), axis=axis)

    def pad(self, x):
        pads = [0, 0, *self.pair(0, 1, 1, 2, -1), 0, 0, *self.pair(0, 1, 1, 2, -1)]
        mode = self.pick(["constant"] * 4 + ["edge", "reflect", "wrap"])
        y = self.add("Pad", x, pads if mode == "constant" else np.abs(pads), self.pick([0.0, 0.0, 0.0, 1.5]), mode=mode)
        self.pick([self.conv, self.pool, self.activation])(y)

    def pool(self, x):
        op, size = self.pick(["MaxPool", "AveragePool", "GlobalAveragePool"]), self.pair(2, 3)
        if op == "GlobalAveragePool":
            return self.add(op, x)
        options = self.window(x, size) | ({"count_include_pad": self.pick([0, 1])} if op == "AveragePool" else {})
        reach = [(taps - 1) * gap + 1 for taps, gap in zip(size, options.get("dilations", [1, 1]), strict=True)]
        # Engines differ on windows larger than the image, on SAME with gaps between windows, and on dilated ceil_mode.
        if min(np.subtract(self.values[x].shape[2:], reach)) < 0 or (
            "auto_pad" in options and max(options["strides"]) > 2
        ):
            raise _InvalidError
        ceil_mode = int(reach == size and "auto_pad" not in options and self.chance(0.4))
        return self.add(op, x, kernel_shape=size, ceil_mode=ceil_mode, **options)

    def view(self, x):
        n, c, h, w = self.values[x].shape
        kind = self.pick(["Reshape", "Transpose", "Slice", "Expand"])
        if kind == "Reshape":
            self.add(kind, x, self.pick([[0, c, w, -1], [n, -1, 1, w], [1, n * c, h, w], [n, c * h * w, 1, 1]]))
        elif kind == "Transpose":
            self.add(kind, x, perm=self.random.sample(range(4), 4))
        elif kind == "Slice":
            start, end, step = self.pick([(1, 2**63 - 1, 1), (0, -1, 2), (-1, -(2**63), -1), (99, 0, -2)])
            self.add(kind, x, [start], [end], [self.pick([0, 1, 1, 2, -1])], [step])
        else:
            self.add(kind, x, [2 if extent == 1 else 1 for extent in (n, c, h, w)])

    def resize(self, x):
        options = {
            "mode": self.pick(["nearest", "nearest", "linear", "cubic"]),
            "coordinate_transformation_mode": self.pick(
                ["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"]
            ),
            "nearest_mode": self.pick(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]),
        }
        sizes = ["", [*self.values[x].shape[:2], *self.pair(2, 6, 13)]]
        self.add("Resize", x, "", *self.pick([sizes, [[1.0, 1.0, *self.pair(0.6, 1.5, 2.0, 2.3)]]]), **options)

    def dense(self, x):
        width = self.values[x].shape[-1]
        y = self.add("MatMul", x, self.normal(width, self.pick([1, 7, width])) / np.sqrt(width))
        if self.chance(0.5):
            self.binary(y)

    def along_axis(self, x):
        op, axis = self.pick(["Softmax", "ReduceMean", "ReduceMax", "CumSum", "Gather"]), self.pick([0, 1, 2, -1])
        if op == "Gather":
            self.add(op, x, self.numbers.integers(-1, self.values[x].shape[axis], 3), axis=axis)
        elif op == "Softmax":
            self.add(op, x, axis=axis)
        else:
            self.add(op, x, axis if op == "CumSum" else [axis])


class _InvalidError(Exception):
    pass
