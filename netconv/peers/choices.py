"""Makes a reference choose as netconv did, wherever ONNX leaves a choice: in random draws, and between close scores."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from netconv.ir.schemas import default_opset
from netconv.ir.types import INT64, Array, DType, Shape
from netconv.peers.onnx_edits import subgraphs

# The operators that rank values, each with the positions of the inputs that decide the order.
RANKINGS = {"ArgMax": (0,), "ArgMin": (0,), "TopK": (0,), "NonMaxSuppression": (0, 1)}
THRESHOLDS = dict.fromkeys(("Greater", "GreaterOrEqual", "Less", "LessOrEqual"), (0, 1))  # the same, for comparisons
SAMPLERS = ("Bernoulli", "Multinomial")  # their input gives the probabilities
_DISTRIBUTION = {"mean": 0.0, "scale": 1.0, "low": 0.0, "high": 1.0, "shape": [], "sample_size": 1}  # the defaults
_ITERATION_RADIX = 1_000_003  # combines the iteration numbers of nested loops into one number
_AXES_AS_INPUT = 18  # the opset

# A tensor's values, by the iteration numbers of the loops around it.
ByIteration = Mapping[Shape, Array]


@dataclass(frozen=True)
class Draws:
    op: str
    options: Mapping[str, Any]
    values: ByIteration
    probabilities: ByIteration | None = None  # that a sampler drew from, unless the model was given them

    def suits(self, node: onnx.NodeProto) -> bool:
        """Whether the node draws from the same distribution."""
        options = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        pairs = ([side.get(name, usual) for side in (options, self.options)] for name, usual in _DISTRIBUTION.items())
        return node.op_type == self.op and all(np.array_equal(np.float32(a), np.float32(b)) for a, b in pairs)


@dataclass(frozen=True)
class Scores:
    values: ByIteration
    scale: float  # of the scores that are not outliers. Nearness is relative to a row's best score, capped at this.


@dataclass(frozen=True)
class Choices:
    """The draws that netconv made and the scores that it ranked or compared, by the name of each layer's first output.

    A choice is imposed only where the scores or probabilities behind it lie within `tolerance` of the reference's
    own. A ranking still returns the reference's values, so netconv's numbers do not reach an output through it.
    """

    tolerance: float = 0.0
    draws: Mapping[str, Draws] = field(default_factory=dict)
    scores: Mapping[str, Mapping[int, Scores]] = field(default_factory=dict)  # by the input's position

    @property
    def layers(self) -> set[str]:
        return {*self.draws, *self.scores}

    def impose(self, proto: onnx.ModelProto) -> onnx.ModelProto:
        if self.layers:
            _Editor(self, default_opset(proto) or 0).edit(proto.graph, [])
        return proto


class _Editor:
    """Rewrites the random, ranking and comparing nodes of an ONNX graph, so that they follow the choices."""

    def __init__(self, choices: Choices, opset: int) -> None:
        self._choices = choices
        self._opset = opset
        self._numbers = itertools.count()
        self._nodes: list[onnx.NodeProto] = []  # of the graph that is being edited

    def edit(self, graph: onnx.GraphProto, counters: Sequence[str]) -> None:
        outer = self._nodes
        self._nodes = []
        for node in graph.node:
            layer = next(filter(None, node.output), "")
            for body in subgraphs(node):
                self.edit(body, [*counters, *self._counter(node, body)])
            if (draws := self._choices.draws.get(layer)) and draws.suits(node):
                self._add("Identity", self._draw(node, draws, counters), into=layer)
            elif layer in self._choices.scores and node.op_type in RANKINGS:
                self._rank(node, self._choices.scores[layer], counters)
            elif layer in self._choices.scores and node.op_type in THRESHOLDS:
                self._compare(node, self._choices.scores[layer], counters)
            else:
                self._nodes.append(node)
        del graph.node[:]
        graph.node.extend(self._nodes)
        self._nodes = outer

    def _name(self) -> str:
        return f"netconv's choice {next(self._numbers)}"

    def _add(self, op: str, *inputs: str | Array, into: str = "", **attributes: Any) -> str:
        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        self._nodes.append(onnx.helper.make_node(op, names, [into or self._name()], **attributes))
        return str(self._nodes[-1].output[0])

    def _constant(self, values: Array) -> str:
        return self._add("Constant", value=onnx.numpy_helper.from_array(np.asarray(values)))

    def _counter(self, node: onnx.NodeProto, body: onnx.GraphProto) -> list[str]:
        """The name of a loop's iteration counter. A Scan has no counter, so it gets one as a further state."""
        if node.op_type != "Scan":
            return [body.input[0].name] if node.op_type == "Loop" else []
        now, one, then = self._name(), self._name(), self._name()
        node.input.insert(0, self._constant(np.array(0, INT64)))
        node.output.insert(0, self._name())
        for side, name in ((body.input, now), (body.output, then)):
            side.insert(0, onnx.helper.make_tensor_value_info(name, onnx.TensorProto.INT64, []))
        body.initializer.append(onnx.numpy_helper.from_array(np.array(1, INT64), one))
        body.node.append(onnx.helper.make_node("Add", [now, one], [then]))
        return [now]

    def _in_this_iteration(self, values: ByIteration, counters: Sequence[str]) -> str:
        if len(values) == 1:
            return self._constant(*values.values())
        current = self._constant(np.zeros(1, INT64))
        keys = np.zeros(len(values), INT64)
        for counter, column in zip(counters, np.array([*values]).T, strict=False):
            current = self._add("Add", self._add("Mul", current, np.array(_ITERATION_RADIX, INT64)), counter)
            keys = keys * _ITERATION_RADIX + column
        is_now = self._add("Cast", self._add("Equal", keys, current), to=onnx.TensorProto.FLOAT)
        every = self._add("SequenceConstruct", *values.values())
        return self._add("SequenceAt", every, self._add("ArgMax", is_now, keepdims=0))

    def _reduce(self, op: str, x: str, axis: int) -> str:
        return (
            self._add(op, x, np.array([axis], INT64))
            if self._opset >= _AXES_AS_INPUT
            else self._add(op, x, axes=[axis])
        )

    def _is_near(self, theirs: str, ours: str, dtype: DType, scale: str | Array) -> str:
        """Adds nodes that test which values are within the tolerance. Infinities never are, even if equal."""
        tolerance = np.array(self._choices.tolerance, dtype)
        margin = self._add("Mul", self._add("Max", self._add("Abs", theirs), self._add("Abs", scale)), tolerance)
        return self._add("Less", self._add("Abs", self._add("Sub", theirs, ours)), margin)

    def _draw(self, node: onnx.NodeProto, draws: Draws, counters: Sequence[str]) -> str:
        """Adds netconv's draws. Where a sampler's probabilities differ, the draw is changed to show the mismatch."""
        drawn = self._in_this_iteration(draws.values, counters)
        if node.op_type.endswith("Like"):
            return self._add("Reshape", drawn, self._add("Shape", node.input[0]))
        if not draws.probabilities:
            return drawn
        theirs = node.input[0]
        ours = self._in_this_iteration(draws.probabilities, counters)
        dtype = _type_of(draws.probabilities)
        is_bernoulli = node.op_type == "Bernoulli"
        to = onnx.helper.np_dtype_to_tensor_dtype(_type_of(draws.values))
        scale = np.ones((), dtype) if is_bernoulli else self._reduce("ReduceMax", theirs, 1)
        is_near = self._add("Or", self._is_near(theirs, ours, dtype, scale), self._add("Equal", theirs, ours))
        is_off = self._add("Not", is_near)
        if is_bernoulli:
            return self._add(
                "Cast", self._add("Xor", self._add("Cast", drawn, to=onnx.TensorProto.BOOL), is_off), to=to
            )
        classes = self._add("Cast", self._add("Gather", self._add("Shape", theirs), np.array(1, INT64)), to=to)
        return self._add(
            "Mod", self._add("Add", drawn, self._reduce("ReduceMax", self._add("Cast", is_off, to=to), 1)), classes
        )

    def _nearby_scores(self, theirs: str, ours: Scores, best: str, counters: Sequence[str]) -> str:
        """Adds netconv's scores where they are within the tolerance of the reference's, and those elsewhere."""
        values, dtype = self._in_this_iteration(ours.values, counters), _type_of(ours.values)
        scale = self._add("Min", self._add("Abs", best), np.array(ours.scale, dtype))
        return self._add("Where", self._is_near(theirs, values, dtype, scale), values, theirs)

    def _compare(self, node: onnx.NodeProto, scores: Mapping[int, Scores], counters: Sequence[str]) -> None:
        for position, given in scores.items():
            largest = self._add("ReduceMax", self._add("Abs", node.input[position]), keepdims=0)
            node.input[position] = self._nearby_scores(node.input[position], given, largest, counters)
        self._nodes.append(node)

    def _rank(self, node: onnx.NodeProto, scores: Mapping[int, Scores], counters: Sequence[str]) -> None:
        options = {attribute.name: attribute.i for attribute in node.attribute}
        best = "ReduceMin" if node.op_type == "ArgMin" or not options.get("largest", 1) else "ReduceMax"
        own = node.input[0]
        values = node.output[0]
        axis = options.get("axis", -1 if node.op_type == "TopK" else 0)
        for position, given in scores.items():
            theirs = node.input[position]
            along = 1 + position if node.op_type == "NonMaxSuppression" else axis
            node.input[position] = self._nearby_scores(theirs, given, self._reduce(best, theirs, along), counters)
        self._nodes.append(node)
        if node.op_type == "TopK" and values:
            node.output[:] = self._name(), node.output[1] or self._name()
            self._add("GatherElements", own, node.output[1], into=values, axis=axis)


def _type_of(values: ByIteration) -> DType:
    return next(iter(values.values())).dtype
