"""A quantized source, edited so that ONNX Runtime computes it in floats. It shares no code with netconv's passes.

ONNX Runtime's integer kernels saturate on processors without VNNI, and never show a value before it is rounded.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from netconv.peers.onnx_edits import all_graphs, subgraphs

UNROUNDED = ":unrounded"  # ends the name of a tensor that holds quantized values before their rounding
_FLOAT, _DOUBLE, _INT32 = onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE, onnx.TensorProto.INT32
_FLOAT32_ACCURACY = 1
# The positions of the operands, each followed by its scale and zero point, and the position of the result's scale.
_QLINEAR = {
    **dict.fromkeys(("Add", "Mul"), ((0, 3), 6)),
    **dict.fromkeys(("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax"), ((0,), 3)),
}


class _Writer:
    """Writes the nodes that take the place of one."""

    def __init__(self, node: onnx.NodeProto, purpose: str = "") -> None:
        """`purpose` keeps the new names apart from those of another edit of the same node."""
        self.inputs = [*node.input, *[""] * 9]  # so that any omitted input reads as ""
        self.result = node.output[0]
        self.nodes: list[onnx.NodeProto] = []
        self._replaced = node.op_type + purpose
        self.options = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}

    def add(self, op: str, *inputs: str, to_name: str = "", **options: Any) -> str:
        name = to_name or f"{self.result}:{self._replaced}{len(self.nodes)}"
        given = list(inputs)
        while given and not given[-1]:
            given.pop()
        self.nodes.append(onnx.helper.make_node(op, given, [name], **options))
        return name

    def number(self, value: float, dtype: type = np.float32) -> str:
        return self.add("Constant", value=onnx.numpy_helper.from_array(np.array(value, dtype)))

    def real(self, position: int, **options: Any) -> str:
        return self.add("DequantizeLinear", *self.inputs[position : position + 3], **options)

    def centred(self, quantized: str, zero: str, to: int) -> str:
        wide = self.add("Cast", quantized, to=to)
        return self.add("Sub", wide, self.add("Cast", zero, to=to)) if zero else wide

    def finish(self, value: str, scale: int | None = None, like: str = "") -> None:
        if scale is None or not self.inputs[scale]:
            self.add("Identity", value, to_name=self.result)
            return
        zero = self.inputs[scale + 1] or self.add("Gather", self._zeros_like(like), self.number(0, np.int64))
        self.add("QuantizeLinear", value, self.inputs[scale], zero, to_name=self.result)

    def _zeros_like(self, quantized: str) -> str:
        flat = self.add("Reshape", quantized, self.add("Constant", value=onnx.numpy_helper.from_array(np.array([-1]))))
        return self.add("Sub", flat, flat)


def compute_in_floats(proto: onnx.ModelProto) -> bool:
    """Each integer operator that sums or rounds becomes a float one, between DequantizeLinear and QuantizeLinear.

    Returns whether there was one.
    """
    has_changed = False
    for graph in reversed(all_graphs(proto)):
        replacements = [_in_floats(node) for node in graph.node]
        if any(replacements):
            _set_nodes(graph, [new for old, own in zip(graph.node, replacements, strict=True) for new in own or [old]])
            has_changed = True
    return has_changed


def _set_nodes(graph: onnx.GraphProto, nodes: Sequence[onnx.NodeProto]) -> None:
    copies = onnx.GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(copies.node)


def _in_floats(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """The nodes that replace this one, or none if it stays."""
    op = node.op_type
    new = _Writer(node)
    given, options = new.inputs, new.options
    if op == "QLinearConv":
        shape = _by_channel(new, given[3])
        scale, zero = (new.add("Reshape", parameter, shape) for parameter in given[4:6])
        weights = new.add("Mul", new.centred(given[3], zero, _FLOAT), scale)
        bias = given[8] and new.add("Mul", new.add("Cast", given[8], to=_FLOAT), new.add("Mul", given[1], given[4]))
        new.finish(new.add("Conv", new.real(0), weights, bias, **options), 6)
    elif op == "QLinearMatMul":
        new.finish(new.add("MatMul", new.real(0), new.add("Mul", new.centred(given[3], given[5], _FLOAT), given[4])), 6)
    elif op.startswith("QLinear") and op[7:] in _QLINEAR and not options.pop("channels_last", 0):
        operands, position = _QLINEAR[op[7:]]
        options.pop("opset", None)  # which is the model's
        new.finish(new.add(op[7:], *map(new.real, operands), **options), position, given[0])
    elif op == "QLinearWhere":
        new.finish(new.add("Where", given[0], new.real(1), new.real(4)), 7)
    elif op == "QLinearConcat":
        new.finish(new.add("Concat", *map(new.real, range(2, len(node.input), 3)), **options), 0)
    elif op == "QGemm":
        b = new.add("Transpose", given[3]) if options.pop("transB", 0) else given[3]
        factors = new.real(0), new.add("Mul", new.centred(b, given[5], _FLOAT), given[4])
        bias = new.add("Cast", given[6], to=_FLOAT) if given[6] else new.number(0)
        bias = new.add("Mul", bias, new.add("Mul", given[1], given[4]))
        new.finish(new.add("Gemm", *factors, bias, beta=options.get("alpha", 1.0), **options), 7)
    elif op in ("ConvInteger", "MatMulInteger"):
        to = _FLOAT if op == "ConvInteger" else _DOUBLE  # it has no Conv on doubles
        zero = new.add("Reshape", given[3], _by_channel(new, given[1])) if given[3] and to == _FLOAT else given[3]
        sums = new.add(op[:-7], new.centred(given[0], given[2], to), new.centred(given[1], zero, to), **options)
        new.finish(new.add("Cast", sums, to=_INT32))
    elif op in ("DynamicQuantizeMatMul", "MatMulIntegerToFloat"):
        if op == "DynamicQuantizeMatMul":
            a, scale, zero = (f"{new.result}:{part}" for part in ("quantized", "scale", "zero"))
            new.nodes.append(onnx.helper.make_node("DynamicQuantizeLinear", given[:1], [a, scale, zero]))
            given = [a, given[1], scale, given[2], zero, *given[3:]]
        sums = new.add("MatMul", new.centred(given[0], given[4], _FLOAT), new.centred(given[1], given[5], _FLOAT))
        y = new.add("Mul", sums, new.add("Mul", given[2], given[3]))
        new.finish(new.add("Add", y, given[6]) if given[6] else y)
    elif op == "MatMulNBits" and options.get("accuracy_level", 0) > _FLOAT32_ACCURACY:
        options |= {"accuracy_level": _FLOAT32_ACCURACY, "domain": node.domain}
        new.add(op, *given, to_name=new.result, **options)
    return new.nodes


def _by_channel(new: _Writer, weights: str) -> str:
    """The shape [-1, 1, 1, ...], of the weights' rank."""
    ones = new.add("Div", shape := new.add("Shape", weights), shape)
    first, rest = (new.add("Constant", value=onnx.numpy_helper.from_array(np.array([n]))) for n in (-1, 1))
    return new.add("Concat", first, new.add("Slice", ones, rest, new.add("Shape", ones)), axis=0)


def add_unrounded(proto: onnx.ModelProto, *, are_read: bool) -> None:
    """Makes each quantizer of data also give its values before rounding. With `are_read`, its readers take those."""
    graphs = all_graphs(proto)
    weights = {"", *(tensor.name for graph in graphs for tensor in graph.initializer)}
    nodes = [node for graph in graphs for node in graph.node if not subgraphs(node)]
    while computed := {name for node in nodes if weights.issuperset(node.input) for name in node.output} - weights:
        weights |= computed
    for graph in reversed(graphs):
        _add_unrounded(graph, weights, are_read=are_read)


def _add_unrounded(graph: onnx.GraphProto, weights: set[str], *, are_read: bool) -> None:
    nodes = []
    for node in graph.node:
        new = _Writer(node)
        reads_data = not weights.issuperset(node.input[:1])
        if node.op_type == "DequantizeLinear" and reads_data and are_read:
            scale, zero = _spread(new, node.input[0], *new.inputs[1:3])
            new.finish(new.add("Mul", new.add("Sub", new.add("Cast", node.input[0], to=_FLOAT), zero), scale))
        elif node.op_type in ("DynamicQuantizeLinear", "QuantizeLinear") and reads_data:
            node.output[0] += ":rounded"  # so that this is read below, also if the result's readers are fed others
            scale, zero = _spread(new, node.input[0], *(node.output[1:] or new.inputs[1:3]))
            ratio = new.add("Add", new.add("Div", new.add("Cast", node.input[0], to=_FLOAT), scale), zero)
            rounded = new.add("Cast", node.output[0], to=_FLOAT)
            half = new.number(0.5)
            # A value that saturates stays within half a step of its quantized value.
            at_least = new.add("Max", ratio, new.add("Sub", rounded, half))
            limited = new.add("Min", at_least, new.add("Add", rounded, half))
            if are_read:
                new.add("Identity", limited, to_name=new.result)
            else:
                new.add("Identity", limited, to_name=new.result + UNROUNDED)
                new.add("Identity", node.output[0], to_name=new.result)
            nodes.append(node)
        nodes += new.nodes or [node]
    _set_nodes(graph, nodes)
    if are_read:
        del graph.value_info[:]
        for info in graph.output:
            info.ClearField("type")


def nudge(proto: onnx.ModelProto, steps: Mapping[str, float]) -> None:
    """Adds a share of a step to what some quantizers round, so that ties go one way. `steps` is by output name."""
    for graph in reversed(all_graphs(proto)):
        _set_nodes(graph, [new for node in graph.node for new in _nudged(node, steps)])


def _nudged(node: onnx.NodeProto, steps: Mapping[str, float]) -> list[onnx.NodeProto]:
    if node.op_type not in ("DynamicQuantizeLinear", "QuantizeLinear") or node.output[0] not in steps:
        return [node]
    new = _Writer(node, " nudged")
    scale, zero = [*node.output[1:], *node.input[1:], ""][:2]
    node.output[0] += ":before the nudge"
    shift = new.add("Mul", _spread(new, node.input[0], scale, zero)[0], new.number(steps[new.result]))
    shifted = new.add("Add", new.add("Cast", node.input[0], to=_FLOAT), shift)
    new.add("QuantizeLinear", shifted, new.add("Cast", scale, to=_FLOAT), zero, to_name=new.result, **new.options)
    return [node, *new.nodes]


def _spread(new: _Writer, like: str, scale: str, zero: str) -> tuple[str, str]:
    """The scale and the zero point of each element, as floats."""
    ones = new.add("Expand", new.number(1, np.uint8), new.add("Shape", like))
    options = {name: value for name, value in new.options.items() if name in ("axis", "block_size")}

    def spread(parameter: str) -> str:
        return new.add("DequantizeLinear", ones, new.add("Cast", parameter, to=_FLOAT), **options)

    return spread(scale), spread(zero) if zero else new.number(0)
