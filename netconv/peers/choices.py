"""Makes a reference choose as netconv did, wherever ONNX leaves a choice: in random draws, and among equal scores."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from netconv.model.types import INT64, Array, Shape
from netconv.peers.onnx_edits import subgraphs

# The inputs that decide each one's order.
RANKINGS = {"ArgMax": (0,), "ArgMin": (0,), "TopK": (0,), "NonMaxSuppression": (0, 1)}
_TURNS_APART = 1_000_003  # so that one number stands for the turns of nested loops

# A tensor's values, by the turns of the loops around it.
Turns = Mapping[Shape, Array]


@dataclass(frozen=True)
class Choices:
    """A layer goes by the name of its first output.

    A ranking layer orders by netconv's scores only where they lie within `tolerance` of the reference's own. It still
    gives the reference's values, so no number of netconv's reaches an output that way.
    """

    draws: Mapping[str, Turns] = field(default_factory=dict)
    scores: Mapping[str, Mapping[int, Turns]] = field(default_factory=dict)  # by the input's position
    tolerance: float = 0.0

    @property
    def layers(self) -> set[str]:
        return {*self.draws, *self.scores}

    def impose(self, proto: onnx.ModelProto) -> onnx.ModelProto:
        if self.layers:
            _Editor(self).edit(proto.graph, [])
        return proto


class _Editor:
    def __init__(self, choices: Choices) -> None:
        self._choices, self._numbers = choices, itertools.count()
        self._nodes: list[onnx.NodeProto] = []  # of the graph in hand

    def edit(self, graph: onnx.GraphProto, counters: Sequence[str]) -> None:
        outer, self._nodes = self._nodes, []
        for node in graph.node:
            layer = next(filter(None, node.output), "")
            for body in subgraphs(node):
                self.edit(body, [*counters, *self._counter(node, body)])
            if layer in self._choices.draws:
                self._add("Identity", self._in_this_turn(self._choices.draws[layer], counters), into=layer)
            elif layer in self._choices.scores and node.op_type in RANKINGS:
                self._rank(node, self._choices.scores[layer], counters)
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
        """A Scan has none, and is given one as a further state."""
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

    def _in_this_turn(self, values: Turns, counters: Sequence[str]) -> str:
        if len(values) == 1:
            return self._constant(*values.values())
        turn, codes = self._constant(np.zeros(1, INT64)), np.zeros(len(values), INT64)
        for counter, column in zip(counters, np.array([*values]).T, strict=False):
            turn = self._add("Add", self._add("Mul", turn, np.array(_TURNS_APART, INT64)), counter)
            codes = codes * _TURNS_APART + column
        is_now = self._add("Cast", self._add("Equal", codes, turn), to=onnx.TensorProto.FLOAT)
        every = self._add("SequenceConstruct", *values.values())
        return self._add("SequenceAt", every, self._add("ArgMax", is_now, keepdims=0))

    def _rank(self, node: onnx.NodeProto, scores: Mapping[int, Turns], counters: Sequence[str]) -> None:
        options = {attribute.name: attribute.i for attribute in node.attribute}
        wants_least = node.op_type == "ArgMin" or not options.get("largest", 1)
        own, (values, *_) = node.input[0], node.output
        for position, turns in scores.items():
            theirs, ours = node.input[position], self._in_this_turn(turns, counters)
            best = self._add("Abs", self._add("ReduceMin" if wants_least else "ReduceMax", theirs))
            tolerance = np.array(self._choices.tolerance, next(iter(turns.values())).dtype)
            margin = self._add("Mul", self._add("Max", self._add("Abs", theirs), best), tolerance)
            is_near = self._add("Less", self._add("Abs", self._add("Sub", theirs, ours)), margin)
            node.input[position] = self._add("Where", is_near, ours, theirs)
        self._nodes.append(node)
        if node.op_type == "TopK" and values:
            node.output[:] = self._name(), node.output[1] or self._name()
            self._add("GatherElements", own, node.output[1], into=values, axis=options.get("axis", -1))
