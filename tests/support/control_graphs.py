"""Seeded random networks on [rows, channels], with nested loops and branches, and rows that the data chooses."""

import itertools
import random

import numpy as np

from tests.support.graphs import make_model

_DEEPEST = 2


class ControlGraph:
    """Each step keeps the channels. Those in `keeping` keep the rows too."""

    def __init__(self, seed, *, has_sequences=True):
        self.random, self.numbers, self.names = random.Random(seed), np.random.default_rng(seed), itertools.count()
        self.pick, self.lines, self.weights, self.depth = self.random.choice, [], {}, 0
        self.channels = self.pick([4, 5, 16, 20])
        self.matrix, self.row = f"float[?,{self.channels}]", f"float[{self.channels}]"
        self.keeping = [self.dense, self.dense, self.shift, self.assign, self.scan, self.mapped]
        self.changing = [self.masked, self.compressed, self.best, self.cut, self.joined, self.distinct, self.suppressed]
        self.nesting = [self.branch, self.branch, self.loop, self.loop, self.stacking, self.listing]
        if not has_sequences:
            self.keeping.remove(self.mapped)
            self.nesting.remove(self.listing)
        values = ["x"]
        for step in (*self.random.choices(self.steps(), k=self.random.randint(1, 4)), self.pick(self.nesting)):
            values.append(step(values[-1]))
        values.append(self.pick(self.steps())(values[-1]))
        outputs = [name for name in values[1:-1] if self.random.random() < 0.2]
        signature = f"(float[N,{self.channels}] x, float limit) => ({', '.join([*outputs, values[-1]])})"
        self.model = make_model(signature, "\n".join(self.lines), self.pick([18, 21]), **self.weights)

    def feeds(self, rows, limit):
        return {"x": self.normal(rows, self.channels), "limit": np.array(limit, np.float32)}

    def normal(self, *shape):
        return np.asarray(self.numbers.standard_normal(shape), np.float32)

    def steps(self):
        return self.keeping + self.changing + self.nesting * (self.depth < _DEEPEST)

    def name(self):
        return f"v{next(self.names)}"

    def add(self, op, *inputs, count=1, graphs=""):
        names = [each if isinstance(each, str) else self.name() for each in inputs]
        self.weights |= {name: each for name, each in zip(names, inputs, strict=True) if not isinstance(each, str)}
        outputs = [self.name() for _ in range(count)]
        self.lines.append(f"{', '.join(outputs)} = {op}({', '.join(names)}) {graphs and f'<{graphs}>'}")
        return outputs[0] if count == 1 else outputs

    def graph(self, input_types, output_types, body):
        """`body` takes the inputs' names, and returns the outputs'."""
        outer, self.lines, self.depth = self.lines, [], self.depth + 1
        inputs = [self.name() for _ in input_types]
        outputs = [self.add("Identity", name) for name in body(*inputs)]
        lines, self.lines, self.depth = self.lines, outer, self.depth - 1
        given, taken = (
            ", ".join(map(" ".join, zip(*side, strict=True)))
            for side in ((input_types, inputs), (output_types, outputs))
        )
        return f"{self.name()} ({given}) => ({taken}) {{ {' '.join(lines)} }}"

    def some(self, x, steps=None):
        for step in self.random.choices(steps or self.steps(), k=self.random.randint(1, 2)):
            x = step(x)
        return x

    def scores(self, x):
        return self.add("Gather<axis=1>", x, self.random.randrange(self.channels))

    def mask(self, x):
        return self.add(self.pick(["Greater", "Less"]), self.scores(x), "limit")

    def count(self, x):
        return self.add("ReduceSum", self.add("Cast<to=7>", self.mask(x)))

    def with_a_row(self, x):
        """ONNX Runtime refuses some operators on no rows."""
        return self.add("Concat<axis=0>", x, self.normal(1, self.channels))

    def total(self, x):
        return self.add("ReduceMean<keepdims=0>", self.with_a_row(x), [0])

    def dense(self, x):
        y = self.add("MatMul", x, self.normal(self.channels, self.channels) / self.channels**0.5)
        return self.add(self.pick(["Softsign", "LeakyRelu"]), self.add("Add", y, self.normal(self.channels)))

    def shift(self, x):
        return self.add("Add", x, self.total(self.pick([x, "x"])))

    def assign(self, x):
        places = self.add("Transpose", self.add("NonZero", self.add("Greater", x, "limit")))
        return self.add("ScatterND", x, places, self.add("Sin", self.add("GatherND", x, places)))

    def scan(self, x):
        def body(state, row):
            state = self.add("Softsign", self.add("Add", state, row))
            return state, self.add("Add", state, self.add("Sin", "limit"))

        body, backwards = self.graph([self.row] * 2, [self.row] * 2, body), self.pick([0, 1])
        options = f"num_scan_inputs=1, scan_input_directions=[{backwards}], body = {body}"
        _, y = self.add("Scan", self.total("x"), self.with_a_row(x), count=2, graphs=options)
        return self.add("Slice", y, [0], [-1])

    def mapped(self, x):
        parts = self.add("SplitToSequence", self.with_a_row(x), self.pick([1, 3]))
        body = self.graph([self.matrix], [self.matrix], lambda part: [self.dense(part)])
        y = self.add("ConcatFromSequence<axis=0>", self.add("SequenceMap", parts, graphs=f"body = {body}"))
        return self.add("Slice", y, [1], [2**62])

    def masked(self, x):
        places = self.add("Transpose", self.add("NonZero", self.mask(x)))
        return self.add("Gather", x, self.add("Squeeze", places, [1]))

    def compressed(self, x):
        return self.add("Compress<axis=0>", x, self.mask(x))

    def best(self, x):
        count = self.add("Min", self.count(x), [self.pick([1, 3, 99])])
        _, places = self.add(f"TopK<largest={self.pick([0, 1])}>", self.scores(x), count, count=2)
        return self.add("Gather", x, places)

    def cut(self, x):
        if self.pick([True, False]):
            return self.add("Slice", x, self.count(x), [2**62])
        return self.add("Gather", x, self.add("Range", 0, self.add("Squeeze", self.count(x)), self.pick([1, 2])))

    def joined(self, x):
        rows = self.add("Concat<axis=0>", self.add("Min", self.count("x"), [3]), [1])
        extra = self.add(self.pick(["Expand", "Tile"]), self.normal(1, self.channels), rows)
        return self.add("Concat<axis=0>", *self.random.sample([x, extra], 2))

    def distinct(self, x):
        keys = self.add("Round", self.scores(x := self.with_a_row(x)))
        _, firsts = self.add(f"Unique<sorted={self.pick([0, 1])}>", keys, count=2)
        return self.add("Gather", x, firsts)

    def suppressed(self, x):
        boxes = self.add("Unsqueeze", self.add("Slice", x, [0], [4], [1]), [0])
        scores = self.add("Unsqueeze", self.scores(x), [0, 1])
        kept = self.add("NonMaxSuppression", boxes, scores, [self.pick([2, 99])], [0.2], "limit")
        return self.add("Gather", x, self.add("Gather<axis=1>", kept, 2))

    def condition(self, x):
        return self.add("Greater", self.add("Gather", self.total(x), 0), self.pick(["limit", 0.1]))

    def branch(self, x):
        first, second = (self.graph([], [self.matrix], lambda: [self.some(self.pick([x, x, "x"]))]) for _ in "ab")
        return self.add("If", self.condition(x), graphs=f"then_branch = {first}, else_branch = {second}")

    def turning(self, x, start, carried_type, body, *gathered_types):
        """A Loop of a fixed or a computed length, which its body may end."""

        def whole(turn, go, carried):
            results = body(turn, carried)
            may_end = carried_type == self.matrix and self.pick([True, False])
            return self.condition(results[0]) if may_end else go, *results

        turns = self.add("Squeeze", self.add("Min", self.count(x), [3])) if self.pick([True, False]) else 2
        graph = self.graph(["int64", "bool", carried_type], ["bool", carried_type, *gathered_types], whole)
        return self.add("Loop", turns, True, start, count=1 + len(gathered_types), graphs=f"body = {graph}")

    def loop(self, x):
        return self.turning(x, x, self.matrix, lambda turn, carried: [self.some(carried)])

    def stacking(self, x):
        def body(turn, carried):
            y = self.some(carried, self.keeping)
            return y, self.add("Add", self.total(y), self.add("Cast<to=1>", turn))

        return self.add("Concat<axis=0>", *self.turning(x, x, self.matrix, body, self.row))

    def listing(self, x):
        def body(turn, parts):
            return [self.add("SequenceInsert", parts, self.some(self.add("SequenceAt", parts, turn)))]

        parts = self.turning(x, self.add("SequenceConstruct", x), f"seq({self.matrix})", body)
        return self.add("ConcatFromSequence<axis=0>", parts)
